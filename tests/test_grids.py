"""Lazy grids in one process. test_cuda.py has the cases under DataParallel, and test_ranks.py those under DDP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from models import YOLOLayer, save_checkpoint, unwrap
from tests.helpers import build, pictures
from utils.training.optimizer import ModelEma


def test_the_grid_is_a_lazy_buffer_that_follows_the_size():
    model = build()
    (layer,) = model.yolo_layers("round")
    assert dict(layer.named_buffers())["grid"].numel() == 0
    model(pictures())
    first = layer.grid
    model(pictures())
    assert layer.grid is first
    model(pictures(1, 96, 32))
    assert dict(layer.named_buffers())["grid"].shape == (4, 12, 2)


@pytest.mark.parametrize("size", [(96, 32), (32, 96)])
def test_centres_are_right_on_a_non_square_input(size):
    output = YOLOLayer([(10, 20)], 1)(torch.zeros(1, 6, size[1] // 8, size[0] // 8), size)
    assert output[0, 0, 3, 1, :4].tolist() == [12, 28, 10, 20]


def test_a_grid_built_in_inference_mode_can_be_saved_for_backward():
    model = build()
    with torch.inference_mode():
        model(pictures())
    scale = torch.ones((), requires_grad=True)
    (model.yolo_layers("round")[0].grid * scale).sum().backward()
    model.train()(pictures())["round"][0].sum().backward()
    assert scale.grad == 448


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_boxes_are_decoded_in_float32_whatever_the_model_is_cast_to(dtype):
    layer = YOLOLayer([(2049, 257)], 1).to(dtype)
    output = layer(torch.zeros(1, 6, 1, 3000, dtype=dtype), (3000, 1))
    assert output[0, 0, 0, 2999, :4].tolist() == [2999.5, 0.5, 2049, 257]


def test_a_huge_width_logit_in_an_ignored_cell_leaves_gradients_finite():
    features = torch.zeros(1, 6, 1, 2)
    features[0, 2, 0, 1] = 200
    YOLOLayer([(8, 8)], 1)(features.requires_grad_(), (16, 8))[..., 0, :].sum().backward()
    assert features.grad.isfinite().all()


def test_a_grid_replaced_by_another_thread_is_not_read():
    class Contested(YOLOLayer):
        """As if a thread with another size stored its grid just after each store of ours."""

        def __setattr__(self, name, value):
            super().__setattr__(name, self._build_grid(1, 1) if name == "grid" else value)

    features = torch.randn(1, 6, 4, 4)
    assert torch.equal(Contested([(8, 8)], 1)(features, (32, 32)), YOLOLayer([(8, 8)], 1)(features, (32, 32)))


def test_two_threads_with_two_sizes_get_the_same_results_as_in_turn():
    model, inputs = build().requires_grad_(False), [pictures(1, 64, 32), pictures(1, 32, 96)] * 40
    with ThreadPoolExecutor(2) as pool:
        for images, output in zip(inputs, list(pool.map(model, inputs)), strict=True):
            assert torch.equal(output["round"][0], model(images)["round"][0])


def test_checkpoints_and_the_average_hold_no_grid_and_exact_anchors(tmp_path):
    model = build().train()
    average = ModelEma(model, 0.9)
    save_checkpoint(tmp_path / "before.pt", model)
    model.eval()(pictures(1, 96, 32))
    save_checkpoint(tmp_path / "after.pt", model)
    average.update(7)
    assert (tmp_path / "before.pt").read_bytes() == (tmp_path / "after.pt").read_bytes()
    (layer,) = average.model.yolo_layers("round")
    assert (layer.grid.numel(), layer.anchors.tolist()) == (0, [[12, 12], [22, 22]])


def test_a_wrapped_model_saves_the_same_keys(tmp_path):
    model = build()
    wrapped = torch.nn.DataParallel(torch.nn.DataParallel(model))
    save_checkpoint(tmp_path / "a.pt", wrapped)
    assert unwrap(wrapped) is model
    assert list(torch.load(tmp_path / "a.pt", weights_only=True)["weights"]) == list(model.state_dict())
