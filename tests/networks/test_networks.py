import copy

import pytest
import timm
import torch
from safetensors.torch import save_file

from nnseg_ext.errors import InputError
from nnseg_ext.networks import imagenet
from nnseg_ext.networks.build import build_network
from nnseg_ext.networks.catalogue import R50_VIT, SWIN_T
from nnseg_ext.networks.speed import SampleNorm, for_training
from nnseg_ext.networks.swin_light import LightSwinUNet
from nnseg_ext.networks.swin_unet import SwinUNet
from nnseg_ext.networks.transunet import TransUNet
from nnseg_ext.networks.unpadded_unet import UnpaddedUNet


def millions(network):
    return sum(parameter.numel() for parameter in network.parameters()) / 1e6


def test_swin_unet_has_the_published_size():
    assert millions(SwinUNet(1, 9)) == pytest.approx(27.2, abs=0.05)


@pytest.mark.parametrize("size", [(97, 131), (5, 7), (64, 64)])
@pytest.mark.parametrize("kind", [SwinUNet, LightSwinUNet])
def test_swin_unet_takes_any_slice(kind, size):
    assert kind(2, 3, (64, 64), width=6)(torch.randn(1, 2, *size)).shape == (1, 3, *size)


def test_unpadded_unet_has_the_published_tile_and_size():
    with torch.device("meta"):
        network = UnpaddedUNet(3, 3)
        assert network(torch.empty(1, 3, 116, 132, 132)).shape == (1, 3, 28, 44, 44)
    assert millions(network) == pytest.approx(19.07, abs=0.01)


@pytest.fixture(scope="module")
def swin_t(tmp_path_factory):
    """Swin-T with random weights in a file, as an offline site would give the real ones."""
    torch.manual_seed(0)
    model, file = (
        timm.create_model(SWIN_T).eval(),
        tmp_path_factory.mktemp("swin") / "model.safetensors",
    )
    save_file(model.state_dict(), file)
    return model, file


def test_encoder_computes_what_timm_computes_and_the_decoder_mirrors_it(swin_t):
    source, file = swin_t
    network = SwinUNet(3, 2).eval()
    imagenet.load_imagenet(network, SWIN_T, str(file))
    source = copy.deepcopy(source)
    for stage in source.layers:
        stage.blocks = stage.blocks[:2]
    picture = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(
        network.encoder(picture)[-1], source.forward_features(picture), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(network.decoder.levels.state_dict(), network.encoder.levels[:3].state_dict())


def test_the_light_networks_encoder_is_all_of_swin_t(swin_t):
    source, file = swin_t
    network, picture = LightSwinUNet(3, 2).eval(), torch.randn(1, 3, 224, 224)
    imagenet.load_imagenet(network, SWIN_T, str(file))
    torch.testing.assert_close(
        network.encoder(picture)[-1], source.forward_features(picture), atol=1e-4, rtol=1e-4
    )


def test_weights_fit_other_windows_and_channels(swin_t):
    source, file = swin_t
    network = SwinUNet(1, 2, (256, 96), window=8)
    imagenet.load_imagenet(network, SWIN_T, str(file))
    torch.testing.assert_close(
        network.encoder.embed.proj.weight, source.patch_embed.proj.weight.sum(1, keepdim=True)
    )
    assert network.encoder.levels[0][0].attn.relative_position_bias_table.shape == (15 * 15, 3)


def test_a_wrong_weights_file_is_refused(tmp_path):
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=r"other\.safetensors: not the weights"):
        imagenet.load_imagenet(SwinUNet(1, 2), SWIN_T, tmp_path / "other.safetensors")


def test_a_failed_download_is_an_error_that_names_the_cure(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(imagenet, "hf_hub_download", offline)
    monkeypatch.setattr(imagenet, "try_to_load_from_cache", lambda *_, **options: None)
    with pytest.raises(InputError, match=r"--set teacher\.weights=FILE"):
        imagenet.load_imagenet(SwinUNet(1, 2), SWIN_T, "imagenet")


def test_transunet_has_the_published_size_and_computes_what_timm_computes():
    with torch.device("meta"):
        assert millions(TransUNet(3, 9)) == pytest.approx(105.3, abs=0.1)
    hybrid, network, tokens = timm.create_model(R50_VIT).eval(), TransUNet(3, 2).eval(), []
    network.start_from_imagenet(hybrid)
    network.norm.register_forward_hook(lambda module, inputs, output: tokens.append(output))
    with torch.no_grad():
        network(picture := torch.randn(1, 3, 224, 224))
        expected = hybrid.norm(hybrid.blocks(hybrid.patch_embed(picture) + hybrid.pos_embed[:, 1:]))
    torch.testing.assert_close(tokens[0], expected, atol=1e-3, rtol=1e-3)


def test_the_fast_form_has_the_same_weights_outputs_and_gradients(tiny):
    torch.manual_seed(0)
    plain = build_network(tiny.plans.configurations["3d_iso"], 1, 10)
    fast, patches = for_training(copy.deepcopy(plain), torch.device("cpu")), torch.randn(2, 1, 24, 24, 24)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert not any(isinstance(layer, torch.nn.InstanceNorm3d) for layer in fast.modules())
    outputs = [network(patches) for network in (fast, plain)]
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(
        *(next(network.parameters()).grad for network in (fast, plain)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("shape", [(2, 4, 5, 6, 7), (2, 16, 5, 6, 7), (1, 8, 9, 10), (1, 16, 9, 10)])
@pytest.mark.parametrize("affine", [True, False])
def test_sample_norm_is_instance_norm_even_on_nearly_constant_features(shape, affine):
    torch.manual_seed(0)
    plain = (torch.nn.InstanceNorm3d if len(shape) == 5 else torch.nn.InstanceNorm2d)(shape[1], affine=affine)
    for weight in plain.parameters():
        weight.data.normal_()
    features, gradient, results = (10 + 0.1 * torch.randn(shape)).requires_grad_(), torch.randn(shape), []
    for layer in (plain, SampleNorm(plain)):
        result = layer(features)
        results.append([result, *torch.autograd.grad(result, [features, *plain.parameters()], gradient)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)
