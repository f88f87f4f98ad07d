import pytest
import torch

from models import Darknet, UserError
from models.cfg.section import parse_cfg, read_cfg
from models.graph.graph import Graph
from tests.helpers import NAMES, ONE_HEAD, ROOT, TRUNK, TWO_HEADS, build, conv, head, pictures, same_outputs, write


def graph(text):
    return Graph(parse_cfg(text, "a.cfg"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters=auto", "filters=15", "need filters=14"),
        ("filters=8", "filtres=8", "Did you mean 'filters'"),
        ("filters=8", "filters=eight", "not a number"),
        ("filters=8", "filters=auto", "only for the convolution just before"),
        ("layers=top", "layers=tpo", "no layer is named 'tpo'"),
        ("layers=top", "layers=40", "use 0 to 3"),
        ("layers=top", "layers=top,middle", "different sizes"),
        ("activation=leaky", "activation=leeky", "Did you mean 'leaky'"),
        ("size=3", "kernel_size=3", "Did you mean 'size'"),
        ("batch_normalize=1", "batchnorm=1", "Did you mean 'batch_normalize'"),
        ("activation=leaky", "act=leaky", "Did you mean 'activation'"),
        ("width=64", "letterbox=1", "Did you mean 'letter_box'"),
        ("width=64", "max_batchs=1", "Did you mean 'max_batches'"),
        ("pad=1", "antialias=1", "Did you mean 'antialiasing'"),
        ("task=round", "task=", "`task=` needs a name"),
        ("pad=1", "task=round", "has no key 'task'"),
        ("pad=1", "xnor=1", "xnor=1 changes the result"),
        ("pad=1", "share_index=0", "share_index=0 changes the result"),
        ("pad=1", "weights_type=center", "weights_type=center changes the result"),
        ("[dropout]", "[region]", r"\[region\] is a Darknet section"),
        ("[dropout]", "[dropuot]", "Did you mean 'dropout'"),
        ("pad=1", "pad 1", "expected `key=value`"),
        ("width=64", "width=60", "multiples of the largest stride, 8"),
        ("anchors=12,12, 22,22", "anchors=12,12", "needs 4 positive numbers"),
    ],
)
def test_a_mistake_names_its_line_and_fix(old, new, message):
    line = TWO_HEADS[: TWO_HEADS.index(old)].count("\n") + 1
    with pytest.raises(UserError, match=rf"a\.cfg:{line}: .*{message}"):
        graph(TWO_HEADS.replace(old, new, 1))


@pytest.mark.parametrize(
    ("section", "key", "is_known"),
    [
        ("[net]", "max_epochs=300", True),
        ("[net]", "random_erase=1", True),
        ("[net]", "try_fix_nan=1", True),
        ("[net]", "rotate=15", False),
        ("[net]", "mosaic_prob=0.5", False),
        ("[net]", "warmup_epochs=3", False),
        ("[convolutional]", "assisted_excitation=4000", True),
        ("[convolutional]", "grad_centr=1", True),
        ("[route]", "clip=10", True),
        ("[yolo]", "track_history_size=5", True),
        ("[yolo]", "ohem_ratio=3", False),
    ],
)
def test_a_key_of_darknets_training_leaves_the_outputs_alone(tmp_path, caplog, section, key, is_known):
    path = write(tmp_path / "a.cfg", TWO_HEADS.replace(section, f"{section}\n{key}"))
    torch.manual_seed(0)
    model = Darknet(path, NAMES)
    model.load_state_dict(build().state_dict())
    assert same_outputs(model, build(), "round")
    assert caplog.text.count("is not known, and is not used") == (not is_known)


def test_a_section_that_darknet_lacks_takes_no_other_keys():
    with pytest.raises(UserError, match="has no key 'hidden'"):
        graph(TWO_HEADS + "[route]\nlayers=top\n[classify]\ntask=c\nclasses=2\nhidden=8\n")


def test_a_no_break_space_in_a_tasks_name_is_a_space():
    two_scales = graph(TRUNK + head("my fish") + head("my\xa0fish", "middle"))
    assert (two_scales.tasks, two_scales.check_tasks(["my\xa0fish"])) == (["my fish"], ["my fish"])


def test_layers_know_their_tasks_channels_and_strides():
    two = graph(TWO_HEADS)
    assert (two.trunk, two.head("round"), two.head("angular")) == ({0, 1, 2}, {4, 5, 6, 7}, {8, 9, 10, 11})
    assert two.nodes[6].layout.shape == (14, 8, 8, 8)


def test_the_trunk_of_one_task_feeds_all_its_scales(fastest):
    assert Graph(read_cfg(fastest.with_suffix(".cfg"))).trunk == set(range(116))
    assert graph(ONE_HEAD).trunk == {0, 1, 2, 4, 5}


def test_only_the_layers_of_the_requested_tasks_run():
    model, ran = build(), []
    for index, layer in enumerate(model.layers):
        layer.register_forward_hook(lambda *_, index=index: ran.append(index))
    assert list(model(pictures(), ["angular"])) == ["angular"]
    assert ran == [0, 1, 2, 8, 9, 10, 11]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_cfg_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "# Café\n\n" + TWO_HEADS.replace("filters=", "Filters = ").replace("[yolo]", "[YOLO]  # head")
    saved = write(tmp_path / "a.cfg", text.replace("\n", " \r\n").encode(encoding))
    assert Graph(read_cfg(saved)).to_text() == graph(TWO_HEADS).to_text()


def test_a_decimal_comma_is_a_decimal():
    assert graph(TWO_HEADS + "scale_x_y=1,05\n").nodes[-1].layout.arguments["scale_xy"] == 1.05


def test_auto_classes_need_names():
    with pytest.raises(UserError, match="classes=auto needs a dataset"):
        build(TRUNK + head("other", classes="auto"))
    assert build(TRUNK + head("light", classes="auto"))(pictures())["light"][0].shape == (2, 2, 8, 8, 8)


def test_a_written_cfg_reads_back_the_same():
    text = graph(TWO_HEADS + "[route]\nlayers=middle\n" + conv(4) + "[classify]\ntask=c\nclasses=2\n").to_text()
    assert graph(text).to_text() == text


@pytest.mark.parametrize("path", sorted((ROOT / "cfg").glob("*.cfg")), ids=lambda path: path.stem)
def test_bundled_cfgs_run_forward_and_backward(path):
    model = Darknet(path.stem, {**NAMES, "first": ["a"], "second": ["b", "c"], "default": ["d"]}, pretrained=False)
    outputs = model(pictures(2, 96, 64))
    torch.stack([layer.mean() for layers in outputs.values() for layer in layers]).sum().backward()
    assert len(outputs) == (2 if "task=" in path.read_text() else 1)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
