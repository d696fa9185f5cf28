import pytest

from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.slurm import sbatch_options


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({"partition": "gpu"}, {"gpus_per_node", "cpus_per_task", "mem"}),
        ({"mem-per-gpu": "32G"}, {"gpus_per_node", "cpus_per_task"}),
        ({"cpus-per-gpu": "8"}, {"gpus_per_node", "mem"}),
        ({"gres": "tmpspace:10G"}, {"gpus_per_node", "cpus_per_task", "mem"}),
        ({"gres": "gpu:a100:1"}, {"cpus_per_task", "mem"}),
    ],
)
def test_a_job_asks_for_each_resource_that_the_user_left_out(given, added):
    assert sbatch_options(Engine(slurm=given)).keys() & {"gpus_per_node", "cpus_per_task", "mem"} == added
