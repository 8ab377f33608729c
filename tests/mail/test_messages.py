import base64
import binascii
import os
import subprocess
from email import message_from_bytes, policy

import pytest
from support.documents import PDF, zipped
from support.dovecot import message
from support.flows import files_in, nothing, queued
from support.mail import collect

from jobflow import Engine, Job


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def read(mail_server):
    async def read(raw, **settings):
        mail_server.deliver(raw)
        [(data, files)] = await collect(mail_server.mailbox(**settings))
        return data, files

    return read


def part(parameters=b"filename=a.pdf", content=b"JVBERg==", kind=b"application/pdf", encoding=b"base64"):
    headers = b"Content-Type: %s\r\nContent-Disposition: attachment; %s\r\nContent-Transfer-Encoding: %s"
    return headers % (kind, parameters, encoding) + b"\r\n\r\n" + content


def multipart(*parts, boundary=b"edge", end=True):
    body = b"".join(b"--%s\r\n%s\r\n" % (boundary, each) for each in parts)
    head = b"Subject: made up\r\nContent-Type: multipart/mixed; boundary=%s\r\n\r\n" % boundary
    return head + body + (b"--%s--\r\n" % boundary if end else b"")


NAMES = {
    b'filename="=?utf-8?B?TcOkcnoucGRm?="': "März.pdf",
    b'filename="=?iso-8859-1?Q?Gr=FC?=\r\n =?iso-8859-1?Q?=DFe.pdf?="': "Grüße.pdf",
    b'filename="=?utf-8?Q?split=C3?= =?utf-8?Q?=A4.pdf?="': "splitä.pdf",
    b"filename*=utf-8''%E8%AB%8B%E6%B1%82.pdf": "請求.pdf",
    b"filename*0*=utf-8''caf%C3; filename*1*=%A9.pdf": "café.pdf",
    b"filename*=utf-8''mac-e%CC%81.pdf": "mac-é.pdf",
    b"filename*=nonsense''plain.pdf": "plain.pdf",
    'filename="roh-ü.pdf"'.encode(): "roh-ü.pdf",
    b'filename="scan[1] #2; 100%.pdf"': "scan[1] #2; 100%.pdf",
    b'filename="Invoice 12/2026.pdf"': "Invoice 12_2026.pdf",
    b"filename='single.pdf'": "single.pdf",
    b"filename=no quotes.pdf size=4": "no quotes.pdf",
    b'filename="an "inner" quote.pdf"': "an _inner_ quote.pdf",
    b'filename="unclosed.pdf': "unclosed.pdf",
    b"filename*=UTF-8''both.pdf; filename*0=bo; filename*1=th.pdf": "both.pdf",
    b'filename="=?latin1?Q?8-bit \xe4\x80.pdf?="': "8-bit ä€.pdf",
    b'filename="=?gb2312?B?sGzGsS5wZGY=?="': "發票.pdf",
    b"filename*=windows-874''%E3%BA.pdf": "ใบ.pdf",
    b'filename="../x"': "_.._x",
    b"filename*=utf-8''..%2F..%2F..%2F..%2Fy": "_.._.._.._.._y",
    b'filename="/tmp/absolute.pdf"': "_tmp_absolute.pdf",
    b'filename="C:\\\\scans\\\\b.pdf"': "C__scans_b.pdf",
    b"filename*=utf-8''nul%00%0A.pdf": "nul__.pdf",
    b"filename*=utf-8''x%E2%80%AEfdp.exe": "x_fdp.exe",
    b'filename=".jobflow-manifest"': "_.jobflow-manifest",
    b'filename="CON.pdf"': "_CON.pdf",
    b'filename=""': "attachment.pdf",
    b'filename=".."': "attachment (2).pdf",
    b"filename=a.pdf": "a.pdf",
    b'filename="a.pdf"': "a (2).pdf",
    b"filename=A.PDF": "A (3).PDF",
    b'filename="a (2).pdf"': "a (2) (2).pdf",
}


async def test_any_attachment_name_becomes_a_plain_name_of_its_own(read, mail_server, tmp_path):
    data, files = await read(multipart(*(part(name, base64.b64encode(name)) for name in NAMES)))
    assert files == {name: given for given, name in NAMES.items()}
    assert {each["name"]: each["sent_as"] for each in data["attachments"]}["_.._x"] == "../x"
    assert files_in(tmp_path).keys() == {"mail/.jobflow/folder-id", *(f"mail/done/{name}" for name in files)}


async def test_overlong_names_are_shortened_and_stay_apart(read):
    names = ["ü" * 400 + end for end in ("1.pdf", "2.pdf", "2.pdf")]
    _, files = await read(message(*((name, b"%d" % n) for n, name in enumerate(names))), pattern="*.pdf")
    assert list(files.values()) == [b"0", b"1", b"2"]
    assert all(name.endswith(".pdf") and len(os.fsencode(name)) <= 255 for name in files)


async def test_attachments_keep_their_bytes_in_every_encoding(read):
    text = b"a;\xe4\r\nb;\xc3\xa4"
    raw = multipart(
        part(b"filename=8bit.csv", text, b"text/csv; charset=latin-1", b"8bit"),
        part(b"filename=quoted.txt", b"a;=E4\r\nb;=C3=\r\n=A4", b"text/plain", b"Quoted-Printable"),
        part(b"filename=spaced.bin", base64.b64encode(text), encoding=b"BASE64 "),
        b"Content-Type: application/xml\r\n\r\n" + text,
        b"Content-Type: image/png; name=inline.png\r\nContent-Disposition: inline\r\n\r\n" + text,
    )
    _, files = await read(raw)
    assert files == dict.fromkeys(
        ["8bit.csv", "quoted.txt", "spaced.bin", "attachment.xml", "inline.png"], text
    )


async def test_a_transfer_encoding_may_have_comments_quotes_or_a_semicolon(read):
    spellings = [b"base64 (by us)", b"(by us) base64", b'"base64"', b"base64;"]
    uuencoded = part(content=b"begin 644 a.pdf\r\n$)5!$1@  \r\n`\r\nend", encoding=b"x-uuencode")
    plain = part(content=b"%PDF", encoding=b"8-bit")
    _, files = await read(multipart(*(part(encoding=each) for each in spellings), uuencoded, plain))
    assert list(files.values()) == [b"%PDF"] * 6


async def test_a_message_that_is_nothing_but_its_attachment_has_that_file(read):
    assert (await read(part()))[1] == {"a.pdf": b"%PDF"}


async def test_attachments_are_found_inside_forwarded_messages(read):
    innermost = message(("invoice.pdf", b"inner"), body="Inner text")
    encoded = part(b"filename=fwd.eml", base64.encodebytes(innermost), b"message/rfc822")
    outer = message_from_bytes(
        message(("invoice.pdf", b"outer"), subject="Fwd", body="FYI"), policy=policy.SMTP
    )
    outer.add_attachment(message_from_bytes(multipart(encoded, part()), policy=policy.SMTP), filename="m.eml")
    data, files = await read(outer.as_bytes())
    assert files == {"invoice.pdf": b"outer", "invoice (2).pdf": b"inner", "a.pdf": b"%PDF"}
    assert (data["subject"], data["text"]) == ("Fwd", "FYI\n")


async def test_a_long_body_is_cut_and_the_original_can_be_a_file(read):
    raw = message(("message.eml", b"theirs"), body="word\n" * 5000)
    data, files = await read(raw, original=True)
    assert (data["text"], data["truncated"]) == ("word\n" * 4000, True)
    assert files == {"message (2).eml": b"theirs", "message.eml": raw}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"not mail at all \xff", {"sender": "", "subject": "", "date": None, "message_id": None}),
        (b"From: Doe, Jo <jo@example.com>\r\n\r\n", {"sender": "jo@example.com"}),
        (b"From: boss@example.org <other@example.com>\r\n\r\n", {"sender": "other@example.com"}),
        (b'From: "\r\nTo: undisclosed:;\r\nDate: 31 Feb 2027 10:00\r\n\r\n', {"to": [], "date": None}),
        (b"Date: 5 Jan 2027 10:00 -0000\r\n\r\n", {"date": "2027-01-05T10:00:00+00:00"}),
        (b"Subject: =?x?Q?a=00?= and =?utf-8?B?A?=\r\n\r\n", {"subject": "a\0 and =?utf-8?B?A?="}),
        (b"Subject: \xc3\xbc =?utf-8?q?=C3=A4?=\r\n folded\r\n\r\n", {"subject": "ü ä folded"}),
        (b"Content-Type: text/html; charset=cp1252\r\n\r\n<p>\x80", {"text": "", "html": "<p>€"}),
        (b"Content-Type: text/plain; charset=CP932\r\n\r\n\x95\x5c", {"text": "表"}),
        (b"Subject: =?utf-7?Q?M+AOQ-rz?=\r\n\r\n", {"subject": "März"}),
        (b"Content-Type: text/plain; charset=punycode\r\n\r\nmnchen-3ya", {"text": "mnchen-3ya"}),
        (b"Content-Type: text/plain; charset=nonsense\r\n\r\nhello", {"text": "hello"}),
    ],
)
async def test_sloppy_headers_and_bodies_are_read_as_far_as_they_go(read, raw, expected):
    data, files = await read(raw)
    assert ({field: data[field] for field in expected}, files) == (expected, {})


def encoded(name, content, kind=b"application/octet-stream"):
    return part(b"filename=" + name, base64.encodebytes(content).replace(b"\n", b"\r\n"), kind)


SCAN = PDF.ljust(114)  # two full lines of base64, with no padding to show where it ends
HOLDS_A_PDF = {
    "no extension": multipart(encoded(b"Invoice", SCAN, b"application/pdf")),
    "a made-up type": multipart(encoded(b"Invoice", SCAN, b"application/x-pdf")),
    "only its content says so": multipart(encoded(b"ATT00001", SCAN)),
    "the other name": multipart(encoded(b"a", SCAN, b"application/octet-stream; name=a.pdf")),
    "no semicolons": multipart(encoded(b"a.pdf", SCAN)).replace(b"; ", b" "),
    "an eml of any type": multipart(encoded(b"x.EML", multipart(encoded(b"a.pdf", SCAN)))),
    "an eml by its other name": multipart(
        encoded(b"x", multipart(encoded(b"a.pdf", SCAN)), b"application/octet-stream; name=x.eml")
    ),
    "an eml by its content": multipart(encoded(b"Fwd", multipart(encoded(b"a.pdf", SCAN)))),
    "no type and no name": multipart(b"Content-Transfer-Encoding: base64\r\n\r\n" + base64.b64encode(SCAN)),
    "a wrong extension": multipart(encoded(b"Invoice.txt", SCAN, b"application/pdf")),
    "a comment after its name": multipart(encoded(b"a.pdf (the invoice)", SCAN)),
    "a boundary in sections": multipart(encoded(b"a.pdf", SCAN)).replace(b"=edge", b"*0=ed; boundary*1=ge"),
    "a footer with a link": encoded(b"a.pdf", SCAN) + b"\r\nReport it: https://example.com/" + b"aB3" * 25,
    "a Mac's two halves": multipart(
        multipart(
            encoded(b"a.pdf", b"\0\5\x16\7 icon", b"application/applefile"),
            encoded(b"a.pdf", SCAN),
            boundary=b"mac",
        )
    ),
    "a footer": encoded(b"a.pdf", SCAN) + b"\r\nDisclaimer\r\nScanned by a gateway\r\n",
    "a footer with a rule": encoded(b"a.pdf", SCAN) + b"-- \r\nScanned\r\n",
    "blank lines": encoded(b"a.pdf", SCAN).replace(b"\r\n", b"\r\n\r\n").replace(b"\r\n\r\nC", b"\r\nC"),
    "uuencoded in the text": b"\r\nHello\r\nbegin 644 a.pdf\r\n%s`\r\nend\r\n"
    % b"".join(binascii.b2a_uu(SCAN[n : n + 45]) for n in range(0, 114, 45)),
    "beside harmless damage": multipart(
        encoded(b"a.pdf", SCAN),
        b"Content-Type: message/rfc822\r\n\r\nContent-Type: multipart/mixed; boundary=none\r\n\r\n",
        b"Content-Type: multipart/alternative; boundary=z\r\n\r\n--z--",
        multipart(encoded(b"logo.png", bytes(99)), boundary=b"one").replace(b"=one", b"=other"),
        part(b"filename=b.png", b"!", b"image/png"),
        encoded(b"winmail.dat", b"\x78\x9f\x3e\x22 only formatting"),
        encoded(b"log.txt.gz", b"\x1f\x8b\x08"),
        encoded(b"smime.p7s", b"a signature"),
        b"\r\n-----Original Message-----\r\nContent-Type: application/pdf; name=a.pdf\r\n\r\n",
        encoded(b"pictures.zip", zipped(**{"a.png": ""})),
    ),
}


@pytest.mark.parametrize("how", HOLDS_A_PDF)
async def test_a_pdf_is_found_however_it_was_sent_and_keeps_its_bytes(read, how):
    _, files = await read(HOLDS_A_PDF[how], pattern="*.pdf")
    assert [(name.endswith(".pdf"), content) for name, content in files.items()] == [(True, SCAN)]


@pytest.mark.parametrize("length", [120, 121])
@pytest.mark.parametrize(
    ("gap", "footer"), [(b"\n", b"Scanned\r\n"), (b"\n", b"\r\nSafe\r\n"), (b"\n\r\n", b"")]
)
async def test_a_short_line_ends_the_base64(read, length, gap, footer):
    text = base64.encodebytes(PDF.ljust(length)).replace(b"\n", b"\r" + gap)
    assert (await read(part(content=text + footer)))[1] == {"a.pdf": PDF.ljust(length)}


async def test_a_declared_type_does_not_overrule_a_name_that_the_content_agrees_with(read):
    data, files = await read(encoded(b"a.csv", b"1;2", b"application/vnd.ms-excel"), pattern="*.xls")
    assert (data["ignored"], files) == (["a.csv"], {})


@pytest.fixture
def openssl(tmp_path):
    def run(command, content=b""):
        arguments = ["openssl", *command.split()]
        return subprocess.run(arguments, input=content, cwd=tmp_path, check=True, capture_output=True).stdout

    run("req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert")
    return run


@pytest.mark.parametrize("options", ["", "-stream"])
async def test_signed_mail_and_signed_files_are_opened(read, openssl, options):
    sign = f"cms -sign -nodetach -binary -signer cert -inkey key {options}"
    signed = openssl(f"{sign} -outform DER", SCAN * 50)
    signed_files = [encoded(name, signed) for name in (b"b.pdf.p7m", b"c.p7m", b"d.pdf.p7s")]
    raw = openssl(sign, multipart(b"\r\nHello", encoded(b"a.pdf", SCAN), *signed_files))
    data, files = await read(raw, pattern="*.pdf")
    assert (data["text"], files) == ("Hello", {"a.pdf": SCAN} | {f"{name}.pdf": SCAN * 50 for name in "bcd"})


@pytest.mark.parametrize("pattern", ["*", "*.pdf"])
async def test_encrypted_mail_fails_even_where_an_attachment_is_required(mail_server, openssl, pattern):
    mail_server.deliver(openssl("cms -encrypt -aes128 cert", multipart(part())))
    job = Job("mail", nothing, poller=mail_server.mailbox(pattern=pattern, require_attachment=True))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, "'smime.p7m' is encrypted" in item.error) == ("failed", True)


WINMAIL = encoded(b"winmail.dat", b"\x78\x9f\x3e\x22\1\0\2\2\x90\6\0", b"application/ms-tnef")
MAY_HIDE_A_PDF = {
    "Outlook's own format": WINMAIL,
    "'a.zip' may hold a file that matches": encoded(b"a.zip", zipped(**{"in/b.pdf": PDF})),
    "'ATT00001.dat' has files": encoded(b"ATT00001.dat", b"\x78\x9f\x3e\x22\1\0\2\2\x90\6\0"),
    "'scans' may hold": encoded(b"scans", zipped(**{"b.pdf": PDF})),
    "'b.pdf.asc' may hold": encoded(b"b.pdf.asc", b"-----BEGIN PGP MESSAGE-----"),
    "is encrypted": b"\r\n-----BEGIN PGP MESSAGE-----\r\n\r\nQUJD",
    "'a.msg' may hold": encoded(b"a.msg", b"Outlook"),
    "its sender has split": b"Content-Type: message/partial; number=1\r\n\r\n" + part(),
    "it is encrypted": b"Content-Type: multipart/encrypted; boundary=z\r\n\r\n--z\r\n\r\n1\r\n--z--",
    "the base64 of 'x.eml' is broken": part(b"filename=x.eml", b"QUJD\r\nQU*D", b"message/rfc822"),
    "as application/applefile": encoded(b"b.pdf", b"\0\5\x16\0" + PDF),
    "the S/MIME of 'b.p7m' is broken": encoded(b"b.p7m", b"nonsense"),
    "boundary between its parts": b"\r\n--lost\r\n" + part(),
    "are broken": b"Content-Type: application/octet-stream;\r\nname=b.pdf\r\n\r\n%PDF",
}


@pytest.mark.parametrize("cause", MAY_HIDE_A_PDF)
async def test_a_part_that_may_hide_a_pdf_fails_its_item_and_keeps_the_sound_ones(mail_server, cause):
    mail_server.deliver(raw := multipart(part(), MAY_HIDE_A_PDF[cause]))
    job = Job("mail", nothing, poller=mail_server.mailbox(pattern="*.pdf"))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, cause in item.error) == ("failed", True), item.error
    failed = files_in(mail_server.folder / "failed")
    assert (failed["a.pdf"], failed["message.eml"]) == (b"%PDF", raw)


async def test_a_pattern_may_ask_for_a_wrapper_itself(read):
    forward = b"Content-Type: message/rfc822\r\n\r\nSubject:  as\r\n  sent\r\n\r\n"
    _, files = await read(multipart(WINMAIL, forward), pattern="winmail.dat, *.eml")
    assert (list(files), files["attachment.eml"]) == (["winmail.dat", "attachment.eml"], forward[32:])


def nested(depth):
    raw = part()
    for level in range(depth):
        raw = multipart(raw, boundary=b"level%dx" % level)
    return raw


UNREADABLE = {
    "boundary between its parts is missing": multipart(part()).replace(b"boundary=edge", b"boundary=other"),
    "base64 of 'a.pdf' is broken": multipart(part(content=b"JVBER")),
    "base64 of 'b.pdf' is broken": multipart(part(b"filename=b.pdf", b"JVBERg==\r\nJVBERg==")),
    "uuencoding of 'a.pdf' is broken": multipart(part(encoding=b"x-uuencode")),
    "unknown transfer encoding 'x-gzip64'": multipart(part(encoding=b"x-gzip64")),
    "headers of 'a.pdf' are broken": multipart(part(b"filename=a.pdf;\r\nsize=4")),
    "an attachment may be missing": multipart(b"\r\nHere is the inv", end=False),
    "'a.pdf' may be cut short": b"Subject: made up\r\n" + encoded(b"a.pdf", PDF)[:-14],
    "nested over 40 deep": nested(45),
    "over 200 parameters": multipart(part(b";" * 201)),
    "very short lines": multipart(part(content=b"\r\n" * 1_100_000)),
    "over 1000 parts": multipart(*[part()] * 1001),
}


@pytest.mark.parametrize("cause", UNREADABLE)
async def test_an_unreadable_message_fails_whole_with_the_reason_and_stops_no_other(mail_server, cause):
    mail_server.deliver(UNREADABLE[cause], message(("good.pdf", b"good")))
    job = Job("mail", nothing, poller=mail_server.mailbox(move_to="Imported"))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        bad, good = await engine.items()
    assert (bad.state, bad.data["subject"], good.state) == ("failed", "made up", "done")
    assert cause in bad.error
    assert files_in(mail_server.folder / "failed")["message.eml"] == UNREADABLE[cause]
    assert (mail_server.messages(), queued(mail_server.folder)) == ({}, {})


async def test_an_attachment_that_may_be_cut_short_runs_only_on_an_operators_word(mail_server):
    mail_server.deliver(multipart(part(), end=False), multipart(part(), b"\r\nOnly a footer is c", end=False))
    async with Engine([Job("mail", nothing, poller=mail_server.mailbox())], store=":memory:") as engine:
        await engine.drain()
        cut, whole = await engine.items()
        assert (cut.state, whole.state) == ("failed", "done")
        assert "'a.pdf' may be cut short" in cut.error
        await engine.retry(cut.id)
        await engine.drain()
        assert (await engine.item(cut.id)).state == "done"
