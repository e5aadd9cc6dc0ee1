"""The page at `/`."""

from importlib.resources import files

import served

from selfspec.serving import page


def test_the_files_need_no_key_but_heed_the_host_and_open_nothing_else():
    shipped = {x.name for x in files(page).iterdir() if not x.name.startswith("__")}
    assert {name for name, _ in page.PATHS.values()} == shipped
    with served.serving(settings={"api_keys": ("a",)}) as server:
        for path in page.PATHS:
            response = server.send(path).getresponse()
            assert response.status == 200 and response.read()
            assert "default-src 'none'" in response.getheader("Content-Security-Policy")
            assert server.ask(path, Host="page.example")[0] == 403
        for path in "/page/", "/page/__init__.py", "/page/../v1/models", "//v1/models":
            assert server.ask(path)[0] == 401
