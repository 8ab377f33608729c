"""examples/desk: its main paths in Chromium, its guards over HTTP, and two real uvicorn workers."""

import html
import io
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin

import httpx
import pypdf
import pytest
import uvicorn
from fastapi import HTTPException, Request
from playwright.sync_api import expect, sync_playwright
from support.servers import require, wait_until

from examples.desk.app import make_app
from examples.desk.login import current_user
from examples.desk.workflow import JOBS
from jobflow import Job
from jobflow.blocking import Client

ROOT = Path(__file__).parents[2]
MIB = 2**20
SCRIPT = "\"'></textarea></title><script>document.title='ran'</script><img src=x onerror=alert(1)>"


def blank_pdf():
    writer = pypdf.PdfWriter()
    writer.add_blank_page(200, 200)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


PDF = blank_pdf()


async def user_in_cookie(request: Request) -> str:
    if "user" not in request.cookies:
        raise HTTPException(401, "Who are you?", {"www-authenticate": "Cookie"})
    return request.cookies["user"].replace("-", " ")


@contextmanager
def serving(app):
    """Requests wait in the socket's backlog until the server has started."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def desk(tmp_path):
    started = threading.Semaphore(0)

    def stuck(item):
        started.release()
        item.wait_for_stop(0 if item.history else 60)

    store = tmp_path / "desk.db"
    app = make_app([*JOBS, Job("stuck", stuck)], store=store, upload_to="read", max_upload_mib=2)
    app.dependency_overrides[current_user] = user_in_cookie
    with (
        serving(app) as url,
        httpx.Client(base_url=url, cookies={"user": "clerk-1"}, trust_env=False, timeout=30) as http,
    ):
        assert http.get("/health").status_code == 200
        with Client(store) as client:
            yield SimpleNamespace(app=app, url=url, http=http, client=client, started=started)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one takes most of a second."""
    require(path := shutil.which("chromium"), "Debian's chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path).new_page()


@pytest.fixture
def visit(tab, desk):
    def visit(path="/", user="clerk-1"):
        tab.context.add_cookies([{"name": "user", "value": user, "url": desk.url}])
        tab.goto(urljoin(desk.url, path))
        return tab

    return visit


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def row(page, job):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=job))


def shown_id(page):
    expect(page).to_have_url(re.compile(r"/items/\w+$"))
    return page.url.rpartition("/")[2]


def upload(page, **files):
    chosen = [{"name": name, "mimeType": "application/pdf", "buffer": body} for name, body in files.items()]
    page.get_by_label("Files").set_input_files(chosen)
    press(page, "Upload")


def version(desk, item):
    return html.unescape(re.search(r'"version" value="(.*?)"', desk.http.get(f"/items/{item.id}").text)[1])


# In Chromium.


@pytest.mark.browser
def test_an_upload_is_split_and_a_clerk_sees_corrects_and_releases_its_parts(desk, visit):
    upload(page := visit("/upload"), **{"a.pdf": PDF, "b.pdf": PDF})
    parent = shown_id(page)
    wait_until(lambda: desk.client.count("check", "held") == 2, "the parts")
    page.reload()
    expect(page.get_by_role("row").filter(has_text="held").get_by_role("link")).to_have_text(
        ["a.pdf", "b.pdf"]
    )

    visit("/")
    press(row(page, "check"), "Take next")
    first = shown_id(page)
    # The browser's viewer has started, which a policy that is too strict would prevent.
    wait_until(lambda: page.title() and any("-extension:" in each.url for each in page.frames), "the viewer")
    page.get_by_label("total").fill("119.00")
    page.get_by_label("Note for the history").fill("from the last line")
    press(page, "Release and take next")
    expect(page).not_to_have_url(re.compile(first))
    page.get_by_label("total").fill("5.00")
    press(page, "Release")
    expect(page.locator("#history")).to_contain_text("released")

    assert desk.client.wait(parent, "30s").state == "done"
    visit(f"/items/{first}")
    expect(page.get_by_role("row").filter(has_text="released")).to_contain_text(
        re.compile(r'clerk 1\s+from the last line\s+data.total: "" → "119.00"')
    )
    expect(
        page.get_by_text(f"confirmed at {desk.client.item(first).ended_at:%Y-%m-%d %H:%M:%S}")
    ).to_be_visible()


@pytest.mark.browser
def test_two_clerks_never_have_the_same_item_and_one_can_give_it_back(desk, visit):
    item = desk.client.submit("check", {"total": ""})
    for _ in range(2):
        press(row(page := visit(), "check"), "Take next")
        assert shown_id(page) == item.id

    press(row(visit(user="clerk-2"), "check"), "Take next")
    expect(page.get_by_role("status")).to_have_text("Nothing is left to take.")
    page.get_by_role("link", name="clerk 1").click()
    press(page, "Take this one")
    expect(page.get_by_role("alert")).to_contain_text("'clerk 1' has claimed")

    press(visit(f"/items/{item.id}"), "Give back")
    expect(page.get_by_role("status")).to_be_visible()
    press(visit(f"/items/{item.id}", user="clerk-2"), "Take this one")
    expect(page.get_by_text("clerk 2, until")).to_be_visible()


@pytest.mark.browser
def test_an_operator_holds_resumes_runs_and_unlocks_jobs(desk, visit):
    stuck = desk.client.submit("stuck")
    assert desk.started.acquire(timeout=30)
    page = visit(user="operator")
    press(row(page, "stuck"), "Unlock")
    expect(page.get_by_role("status")).to_have_text("Locks freed: 1.")
    history = desk.client.wait(stuck, "30s").history
    assert [(entry.what, entry.by) for entry in history] == [("unlocked", "operator"), ("done", None)]

    expect(row(page, "report")).to_contain_text(re.compile(r"18:00.*next \d{4}", re.S))
    press(row(page, "report"), "Hold")
    expect(row(page, "report")).to_contain_text("only an active job works")
    press(row(page, "report"), "Resume")
    press(row(page, "report"), "Run now")
    assert desk.client.wait(shown_id(page), "30s").state == "done"


@pytest.mark.browser
def test_an_operator_pages_through_a_search_and_retries_all_that_match(desk, visit):
    wanted = desk.client.submit_many("book", [{"total": "?"}] * 60, tags={"batch": 7})
    other = desk.client.submit("book", {"total": "?"}, tags={"batch": 8})
    wait_until(lambda: desk.client.count("book", "failed") == 61, "the failures")
    desk.client.set_state("book", "hold")
    page = visit(user="operator")
    row(page, "book").get_by_role("link", name="61").click()
    page.get_by_label("Tag").fill("batch=7")
    page.get_by_label("Error contains").fill("not an amount")
    page.get_by_label("Arrived from").fill(f"{wanted[0].created_at:%Y-%m-%d}")
    page.get_by_label("Arrived until").fill(f"{other.created_at:%Y-%m-%d}")
    press(page, "Search")
    expect(page.get_by_role("heading", name="60 items")).to_be_visible()
    newest_first = [item.id for item in reversed(wanted)]
    expect(page.locator("tbody a")).to_have_text(newest_first[:50])
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody a")).to_have_text(newest_first[50:])

    press(page, "Retry all that match")
    expect(page.get_by_role("status")).to_have_text("Items retried: 60.")
    assert [item.id for item in desk.client.items("book", "failed")] == [other.id]
    assert desk.client.item(wanted[0]).history[-1].by == "operator"

    visit(f"/items/{other.id}", user="operator")
    page.get_by_label("total").fill("1.00")
    press(page, "Retry")
    expect(page.get_by_role("heading", level=1)).to_contain_text("waiting")
    assert desk.client.item(other).data == {"total": "1.00"}


@pytest.mark.browser
def test_text_is_shown_as_text_and_fields_left_alone_keep_their_values(desk, visit):
    data = {SCRIPT: SCRIPT, "lines": f"\none\r\n{SCRIPT}\n", "pages": 3, "none": None, "list": [1, "2"]}
    item = desk.client.submit("check", data, tags={"tag": SCRIPT}, files={"<img src=x>.svg": SCRIPT.encode()})
    page = visit("/items?error=" + SCRIPT)
    expect(page.get_by_label("Error contains")).to_have_value(SCRIPT)
    visit(f"/items/{item.id}")
    expect(page.locator("script, img, iframe")).to_have_count(0)
    with page.expect_download():
        page.get_by_role("link", name=".svg").click()
    press(page, "Take this one")
    page.get_by_label("pages").fill("4")
    expect(page.locator("script, img")).to_have_count(0)
    press(page, "Release")
    expect(page.locator("#history")).to_contain_text("data.pages: 3 → 4")
    assert desk.client.item(item).data == data | {"pages": 4}


@pytest.mark.browser
def test_a_form_on_another_port_of_this_machine_is_refused(desk, visit):
    async def other_site(scope, receive, send):
        if scope["type"] == "http":
            form = f"<form method=post action={desk.url}/jobs/run><button name=job value=report>Go</button>"
            await send(
                {"type": "http.response.start", "status": 200, "headers": [("content-type", "text/html")]}
            )
            await send({"type": "http.response.body", "body": form.encode()})

    with serving(other_site) as url:
        press(page := visit(url), "Go")
        expect(page.get_by_role("alert")).to_contain_text("from another site")
    assert desk.client.count() == 0


@pytest.mark.browser
def test_the_limit_is_explained_and_the_colours_follow_the_system(visit):
    upload(page := visit("/upload"), **{"big.pdf": bytes(3 * MIB)})
    expect(page.get_by_role("alert")).to_contain_text("The limit is 2 MiB")
    for scheme, colour in {"light": "rgb(245, 246, 248)", "dark": "rgb(18, 21, 26)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


# Over HTTP.


def test_other_sites_and_other_host_names_are_refused(desk):
    def code(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return desk.http.post("/jobs/run", data={"job": "report"}, headers=headers).status_code

    assert code(sec_fetch_site="cross-site") == code(sec_fetch_site="same-site") == 403
    assert code(origin="http://other.example") == code(origin="null") == 403
    assert code(host="other.example", origin="http://other.example", sec_fetch_site="same-origin") == 403
    assert desk.http.get("/items", headers={"host": "localhost.other.example"}).status_code == 403
    assert desk.client.count() == 0
    assert code(sec_fetch_site="same-origin") == code(origin=desk.url) == code() == 303


def test_every_route_but_health_needs_the_login(desk):
    desk.http.cookies.clear()
    paths = desk.app.openapi()["paths"]
    assert len(paths) > 10
    for path, methods in paths.items():
        for method in methods if path != "/health" else ():
            response = desk.http.request(method, re.sub(r"{\w+}", "0", path))
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Cookie"), path


def test_the_stand_in_for_a_login_serves_only_this_machine(desk):
    desk.app.dependency_overrides.clear()
    assert desk.http.get("/").status_code == 200
    # uvicorn takes a local proxy's word for where a request came from.
    assert desk.http.get("/", headers={"x-forwarded-for": "192.0.2.1"}).status_code == 403


def test_only_a_pdf_is_shown_and_names_are_made_plain(desk):
    for sent, content, disposition in [
        ("scan.html", PDF, "inline; filename*=UTF-8''scan.html"),
        ("page.pdf", SCRIPT.encode() + PDF, "attachment; filename*=UTF-8''page.pdf"),
        ("../../a.svg", b"<svg onload='alert(1)'/>", "attachment; filename*=UTF-8''a.svg"),
        ("ü; \u202efdp.exe", b"", "attachment; filename*=UTF-8''%C3%BC%3B%20_fdp.exe"),
    ]:
        place = desk.http.post("/upload", files={"files": (sent, content, "text/html")}).headers["location"]
        assert desk.client.wait(place.rpartition("/")[2], "30s").tags == {"uploaded_by": "clerk 1"}
        file = desk.http.get(f"{place}/files/0")
        assert (file.content, file.headers["content-disposition"]) == (content, disposition)
        assert file.headers["content-type"] == f"application/{'pdf' if content == PDF else 'octet-stream'}"
        for response in (file, desk.http.get(place)):
            assert response.headers["x-content-type-options"] == "nosniff"
            assert response.headers["content-security-policy"].startswith("default-src 'none';")


def test_an_upload_of_undeclared_length_is_stopped_at_the_limit(desk):
    start = b'--x\r\ncontent-disposition: form-data; name="files"; filename="a"\r\n\r\n'
    headers = {"content-type": "multipart/form-data; boundary=x"}
    for size, code, items in [(2 * MIB, 413, 0), (2 * MIB - 100, 303, 1)]:
        body = iter([start, bytes(size), b"\r\n--x--\r\n"])
        assert desk.http.post("/upload", content=body, headers=headers).status_code == code
        assert desk.client.count() == items


def test_mistakes_get_a_page_that_says_what_is_wrong(desk, tmp_path):
    desk.client.submit("check", {"pages": 1}, files={"gone.pdf": PDF})
    item = desk.client.claim("check", by="clerk 1")
    here, form = f"/items/{item.id}", {"version": version(desk, item)}
    next(tmp_path.rglob("*gone.pdf")).unlink()
    get, post = desk.http.get, desk.http.post
    for response, code, words in [
        (get(here), 200, "gone.pdf"),
        (get(f"{here}/files/0"), 404, "no longer"),
        (get(f"{here}/files/-1"), 404, "no such file"),
        (get("/items/unknown"), 404, "unknown"),
        (get("/items?after=unknown"), 404, "unknown"),
        (get("/items?state=lost"), 422, "lost"),
        (get("/items?since=soon"), 422, "since"),
        (get("/items?tag=batch"), 422, "name=value"),
        (post("/items/retry?job=check"), 422, "Only failed"),
        (post("/jobs/run"), 422, "job"),
        (post("/jobs/run", data={"job": "check"}), 409, "manual step"),
        (post("/jobs/state", data={"job": "check", "state": "finished"}), 422, "state"),
        (post("/upload"), 422, "Choose"),
        (post("/upload", files=[("files", ("a", b"1")), ("files", ("b/a", b"2"))]), 422, "different names"),
        (post("/upload", files={"files": ("..", b"1")}), 422, "cannot name a file"),
        (post(f"{here}/release", data=form | {"field-0": "two"}), 422, "pages"),
        (post(f"{here}/release", data=form | {"field-0": "NaN"}), 422, "JSON"),
    ]:
        assert (response.status_code, response.headers["content-type"][:9]) == (code, "text/html"), (
            response.url
        )
        assert words in response.text, response.url
    assert desk.client.item(item).history == item.history


def test_a_page_that_was_left_open_cannot_undo_a_correction(desk):
    desk.client.submit("check", {"total": "1.00"})
    item = desk.client.claim("check", by="clerk 1")
    form = {"version": version(desk, item), "field-0": "1.00"}
    desk.client.move(item, "check", data={"total": "2.00"})
    assert desk.http.post(f"/items/{item.id}/release", data=form).status_code == 409
    assert desk.client.item(item).data == {"total": "2.00"}


def test_two_workers_share_the_store_and_shut_down_cleanly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", ROOT / "examples", "--workers", "2", "--fd", str(listener.fileno())]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "desk.app:app", *options],
            cwd=tmp_path,
            pass_fds=[listener.fileno()],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False, follow_redirects=True) as http:
            wait_until(lambda: http.get("/health").json()["engines"] == 2, "both engines")
            assert http.post("/upload", files={"files": ("a.pdf", PDF)}).status_code == 200
    finally:
        server.terminate()
        log = server.communicate(timeout=60)[1]

    assert (server.returncode, log.count("Application shutdown complete")) == (0, 2)
    assert "Traceback" not in log
    with Client(tmp_path / "desk.db") as client:
        assert (client.status().stations, client.count()) == ([], 1)
