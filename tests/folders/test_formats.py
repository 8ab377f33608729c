"""The formats that show a cut, under the default readiness rule."""

import gzip
import struct
import tracemalloc

import pytest
from support.documents import PDF, WHOLE, black_tiff, image, zipped
from support.flows import drop, files_in, nothing, states

from jobflow import Engine, Job
from jobflow.pollers import Folder

LOCKED = struct.pack("<8s20xHH16xI460x", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", 0xFFFE, 9, 1) + b"\1" * 1024


@pytest.fixture
def taken(inbox, clock):
    """Drops files, and gives the names of those that are taken within a time."""

    async def run(files, within="6s"):
        for name, content in files.items():
            drop(inbox, name, content)
        job = Job("read", nothing, poller=Folder(inbox))
        async with Engine([job], store=":memory:", clock=clock):
            await clock.advance(within)
        return set(files_in(inbox / "done"))

    return run


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("name", WHOLE)
async def test_a_cut_at_any_offset_is_never_taken(taken, name):
    content = WHOLE[name]
    # An encoder may pad the last page of a TIFF, and nothing points there.
    end = len(content) - 16 if name in ("pages.tiff", "big.tif") else len(content)
    cuts = {f"{length} {name}": content[:length] for length in range(end)}
    assert await taken({name: content, **cuts}, "40s") == {name}


# In an uncompressed image, zeros are pixels like any others. As the link to a next page, they say "none".
@pytest.mark.parametrize(
    "name", sorted(WHOLE.keys() - {"directory first.tif", "big-endian.tif", "big.tif", "pages.tiff"})
)
async def test_nor_is_one_whose_rest_was_preallocated(taken, name):
    content = WHOLE[name]
    cuts = {f"{n} {name}": content[:n].ljust(len(content), b"\0") for n in range(0, len(content) * 3 // 4, 3)}
    assert await taken(cuts, "40s") == set()


async def test_a_whole_file_is_taken_at_once_under_any_name(taken):
    files = {f"{name}{ending}": WHOLE[name] for name in WHOLE for ending in ("", ".dat", ".pdf", ".json")}
    assert await taken(files) == set(files)


async def test_a_cut_shows_under_a_name_that_says_nothing(taken):
    names = WHOLE.keys() - {"after a mark.pdf", "after a zero.pdf", "bare.xml"}
    assert await taken({f"{name}.dat": WHOLE[name][: len(WHOLE[name]) // 2] for name in names}) == set()


@pytest.mark.parametrize("trailer", [bytes(3_000_000), b"<p>hi</p>\n" * 600, b"\r\n0\r\n\r\n"], ids=len)
async def test_padding_or_a_trailer_holds_no_whole_file_for_good(taken, trailer):
    files = {name: content + trailer for name, content in WHOLE.items()}
    assert await taken(files, "31s") == set(files)


@pytest.mark.parametrize("content", [PDF + b"\nproducer's note", black_tiff()], ids=["a trailer", "zeros"])
async def test_an_end_that_may_be_none_makes_the_quiet_time_longer(inbox, clock, content):
    drop(inbox, "a.pdf", content)
    async with Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await clock.advance("29s")
        assert await states(engine) == []
        await clock.advance("2s")
        assert await states(engine) == ["done"]


async def test_what_does_not_start_as_its_name_says_is_not_whole(taken):
    starts = [bytes(4000), b"\xef\xbb\xbf", b"\xff\xfe", PDF[9:], b"<< /Type /Page >>\n", b'"b": 1}', b"text"]
    files = {f"{n} {name}": start for n, start in enumerate(starts) for name in WHOLE}
    files |= {"later revision.pdf": PDF + b"\n2 0 obj\n<</Type", "second member.gz": WHOLE["plain.gz"] * 2}
    files |= {"a number.pdf": b"12", "an error page.pdf": b"<html>404</html>", "begun.pdf": PDF + b"\n12 0 o"}
    files |= {
        "second image.jpg": image("JPEG") + image("JPEG")[:-9],
        "locked.xlsx": LOCKED[:512] + bytes(1024),
    }
    files["second member.gz"] = files["second member.gz"][:-5]
    assert await taken(files, "40s") == set()


async def test_what_only_resembles_a_cut_file_is_the_handlers_business(taken):
    files = {
        "mismatched.xml": "<a></b>",
        "unclosed child.xml": "<a><br></a>",
        "page.dat": "<!DOCTYPE html><p>hello",
        "chat.txt": "<ops> it works",
        "framed.dat": "<STX>abc\n",
        "header.csv": "<id>;<name>\n1;x\n",
        "prolog.csv": '<?xml version="1.0"?>;1\n',
        "app.log": '[INFO] said "hi',
        "parts.txt": '[12" screws',
        "grade.txt": "M",
        "letter.rtf": r"{\rtf1 hello",
        "lines.jsonl": '{"a": 1}\n{"a": 2}\n',
        "number.json": "12\n",
        "text.json": '"a"',
        "spaced.pdf": PDF + b"\r\n\0\0",
        "black.tif": image("TIFF")[:-64] + bytes(64),
        "members.gz": gzip.compress(b"a") * 3,
        "empty.zip": zipped(),
        "many.zip": zipped(**{str(n): "" for n in range(66_000)}),
        "locked.xlsx": LOCKED,
    }
    assert await taken(files) == set(files)


def shared_strips(pages):
    """A TIFF whose pages all point to one long list of strips."""
    strips, first = struct.pack("<I", 8) * 100_000, 400_008
    entry = struct.pack("<HHHII", 1, 273, 4, 100_000, 8)
    directories = (entry + struct.pack("<I", first + 18 * page) for page in range(1, pages + 1))
    return b"II*\0" + struct.pack("<I", first) + strips + b"".join(directories)


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("deep.xml", lambda: b"<a>" * 3_000_000, "nested over 100,000 deep"),
        ("long value.xml", lambda: b'<a b="' + b"c" * 60_000_000, "cut short"),
        ("deep.json", lambda: b'["' * 5_000_000, "cut short"),
        ("pages.tif", lambda: shared_strips(10_000), "too many parts"),
        ("zeros.gz", lambda: gzip.compress(bytes(100_000_000), 1)[:-1], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_check_needs_little_memory_or_says_why_it_gave_up(inbox, clock, name, make, reason):
    drop(inbox, name, make())
    tracemalloc.start()
    try:
        job = Job("read", nothing, poller=Folder(inbox))
        [left] = (await Engine([job], store=":memory:", clock=clock).drain()).reasons
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()
    assert reason in left.sentence
