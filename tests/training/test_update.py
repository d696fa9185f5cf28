import copy

import torch
from support import CPU
from torch import nn

from nnseg_ext.planning.recipes import make_recipe
from nnseg_ext.planning.settings import StageSettings
from nnseg_ext.training.methods import Batch, Method
from nnseg_ext.training.update import Update


def test_a_network_that_fails_to_compile_trains_as_one_that_never_tried(caplog):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.Conv3d(4, 3, 1))
    (compiled := copy.deepcopy(plain)).compile(backend=broken)
    recipe = make_recipe(StageSettings(share=1, epochs=1), 100, 1, 1, (6, 6, 6), False, False)
    batch, before = (
        Batch(torch.randn(2, 1, 6, 6, 6), torch.randint(3, (2, 6, 6, 6)), 2),
        plain[0].weight.clone(),
    )
    with torch.compiler.set_stance("default"):
        for network in (plain, compiled):
            update = Update([network], Method(0.3), recipe, CPU)
            update(batch, 0), update(batch, 1)
    assert caplog.text.count("Compiling failed") == 1
    assert torch.equal(compiled[0].weight, plain[0].weight) and not torch.equal(plain[0].weight, before)
