"""Input past a stated limit is refused clearly, by a process with little memory and time."""

import resource
import struct
import sys
import zlib

import pytest

from tests.helpers import ONE_HEAD, python, write
from utils.datasets.formats.voc import parse_xml
from utils.plain_yaml import read_yaml

READERS = {
    "png": "from utils.images import read_image as read",
    "cfg": "from models.cfg import section; from models.graph import graph; "
    "read = lambda path: graph.Graph(section.read_cfg(path))",
    "yaml": "from utils.plain_yaml import read_yaml as read",
    "xml": "from utils.datasets.formats.voc import parse_xml as read",
}


def png_header(side):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(99)), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))
ENTITIES = '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
CASES = {
    "pixels": ("png", png_header(13_000), "150,000,000 pixels"),
    "far more pixels": ("png", png_header(100_000), "150,000,000 pixels"),
    "layers": ("cfg", "[net]\n" + "[empty]\n" * 200_000, "at most 10,000 layers"),
    "parameters": ("cfg", ONE_HEAD.replace("=16", "=99999").replace("=24", "=99999"), "1,000,000,000 parameters"),
    "map size": ("cfg", ONE_HEAD.replace("[dropout]", "[upsample]\nstride=99999"), "cannot be built"),
    "expansion": ("yaml", LAUGHS, "1,000,000 values"),
    "recursion": ("yaml", "a: &a [*a]", "50 levels"),
    "aliases": ("yaml", "a: &a x\nb: [" + "*a, " * 2000 + "]", "1,000 aliases"),
    "nesting": ("yaml", "a: " + "[" * 100_000, "50 levels"),
    "entities": ("xml", f"<!DOCTYPE a [{ENTITIES}]><annotation>&e12;</annotation>", "100 XML entities"),
    "external entity": ("xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.xml">]><annotation>&e;</annotation>', "plain text"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the memory cap")
@pytest.mark.parametrize("case", CASES)
def test_past_a_limit(tmp_path, case):
    suffix, content, message = CASES[case]

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    script = f"import sys, pathlib; {READERS[suffix]}; read(pathlib.Path(sys.argv[1]))"
    last_line = python("-c", script, write(tmp_path / f"a.{suffix}", content), preexec_fn=cap).stderr.splitlines()[-1]
    assert message in last_line
    assert last_line.startswith(("models.errors.UserError", "utils.images.UnreadableImageError"))


def test_ordinary_aliases_and_entities_work(tmp_path):
    assert read_yaml(write(tmp_path / "a.yaml", "a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}"))["b"] == {"x": "1", "y": "3"}
    assert (
        parse_xml(write(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY e "cat">]><annotation>&e;</annotation>')).text
        == "cat"
    )
