"""Small whole files in each format that shows a cut, from real encoders where there is one."""

import gzip
import io
import json
import struct
import zipfile
from random import Random

from PIL import Image

PDF = b"%PDF-1.7\n1 0 obj\n<<>>\nendobj\ntrailer\n<<>>\n%%EOF"
XML = '<?xml version="1.0" encoding="{}"?><R nr="ä/>"><![CDATA[</R>]]><!-- </R> --><R/><R>Größe</R></R>'


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def image(kind, mode="L", pages=1, **options):
    first, *rest = (Image.frombytes("L", (8, 8), Random(n).randbytes(64)).convert(mode) for n in range(pages))
    first.save(
        buffer := io.BytesIO(), kind, **options, **({"save_all": True, "append_images": rest} if rest else {})
    )
    return buffer.getvalue()


def black_tiff():
    Image.new("L", (64, 64)).save(buffer := io.BytesIO(), "TIFF")
    return buffer.getvalue()


def linearized():
    start = b"%%PDF-1.7\n1 0 obj\n<</Linearized 1/L %04d/N 1>>\nendobj\nstartxref\n0\n%%%%EOF\n"
    rest = b"2 0 obj\n<<>>\nendobj\nstartxref\n9\n%%EOF"
    return start % len(start % 0 + rest) + rest


def jpeg_with_thumbnail():
    whole, exif = image("JPEG"), b"Exif\0\0" + image("JPEG", quality=5, optimize=True)
    return whole[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + whole[2:]


WHOLE = {
    "plain.pdf": PDF,
    "linearized.pdf": linearized(),
    "after a mark.pdf": b"\xef\xbb\xbf\r\n" + PDF,
    "after a zero.pdf": b"\0\5a.pdf".ljust(128, b"\0") + PDF,
    "directory first.tif": image("TIFF"),
    "big-endian.tif": image("TIFF", "I;16B"),
    "fax.tif": image("TIFF", "1", compression="group4"),
    "pages.tiff": image("TIFF", pages=3, compression="tiff_lzw"),
    "big.tif": image("TIFF", pages=2, big_tiff=True),
    "thumbnail.jpg": jpeg_with_thumbnail(),
    "progressive.JPEG": image("JPEG", progressive=True),
    "plain.png": image("PNG"),
    "plain.gz": gzip.compress(Random(0).randbytes(50), mtime=0),
    "nested.zip": zipped(inner=zipped(a="a"), b="b"),
    "utf-8.xml": XML.format("UTF-8").encode(),
    "with a mark.xml": XML.format("UTF-8").encode("utf-8-sig"),
    "latin-1.xml": XML.format("ISO-8859-1").encode("latin-1"),
    "cyrillic.xml": '<?xml version="1.0" encoding="cp1251"?><Файл><Id/><Док/></Файл>'.encode("cp1251"),
    "utf-16.xml": XML.format("UTF-16").encode("utf-16"),
    "bare.xml": b"\r\n<!DOCTYPE a [<!ENTITY e '<b>'>]><a><b/></a>",
    "plain.json": json.dumps({"a": ['}]"\\', float("nan"), None], "\u00e4": {}}, ensure_ascii=False).encode(),
    "utf-16.json": json.dumps([1, {"a": "b"}]).encode("utf-16"),
}
