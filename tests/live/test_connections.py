import http.server
import json
import threading

import pytest


@pytest.mark.ci_sites("local", "azure")
@pytest.mark.parametrize("site", ["local", "ray", "azure"], indirect=True)
def test_the_test_button_says_what_it_reached_or_what_is_wrong(airflow, site):
    def press(conn_id, **changes):
        fields = {**site.connection, "connection_id": conn_id, "extra": json.dumps(site.connection.get("extra", {}))}
        airflow.call("POST", "/connections", **{**fields, **changes})
        # As the page sends it: secrets masked, and 0 for no port.
        return airflow.call(
            "POST", "/connections/test", **{**airflow.call("GET", f"/connections/{conn_id}"), "port": 0}
        )

    good, bad = (
        press(f"{site.conn_id}_good"),
        press(f"{site.conn_id}_bad", password="wrong", extra='{"root": "/proc/x"}'),
    )
    assert (good["status"], good["message"][:8]) == (True, "Reached "), good
    assert not bad["status"]
    assert any(word in bad["message"] for word in ("/proc/x", "token", "subscription_id")), bad
    if site.connection["conn_type"] == "distjob_local":
        no_python = press("no_python", extra=json.dumps({**site.connection["extra"], "python": "/no/python"}))
        assert (no_python["status"], "/no/python cannot be run" in no_python["message"]) == (False, True), no_python
    else:
        incomplete = press(f"{site.conn_id}_incomplete", host=None, extra="{}")
        assert (incomplete["status"], f"{site.conn_id}_incomplete" in incomplete["message"]) == (False, True), (
            incomplete
        )


@pytest.fixture
def proxy():
    """The address of a proxy in front of Ray, which lets in only the requests that have its key."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            has_key = self.headers.get("X-Key", "").startswith("planted-")
            is_let_in = has_key and self.headers["Authorization"] == "Bearer the-token"
            self.send_response(200 if is_let_in else 403)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.61.0"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_rays_headers_are_masked_and_survive_saving_the_form_again(airflow, proxy):
    (form,) = (one for one in airflow.api.get("/ui/connections/hook_meta").json() if "Ray" in one["hook_name"])
    (field,) = (name for name, one in form["extra_fields"].items() if one["schema"].get("format") == "password")

    def save_twice_and_test(conn_id, extra):
        """Returns what the API shows of the connection, and the answer of the Test button."""
        fields = {"conn_type": "distjob_ray", "host": proxy, "password": "the-token", "extra": json.dumps(extra)}
        airflow.call("POST", "/connections", connection_id=conn_id, **fields)
        (listed,) = airflow.call("GET", f"/connections?connection_id_pattern={conn_id}")["connections"]
        saved = airflow.call("PATCH", f"/connections/{conn_id}", **listed)
        return json.loads(listed["extra"]), airflow.call("POST", "/connections/test", **saved)

    # Each key is different, since the server also masks by value any secret that it has used.
    reached = {"status": True, "message": f"Reached Ray 2.61.0 at {proxy}."}
    assert save_twice_and_test("as_text", {field: '{"X-Key": "planted-1"}'}) == ({field: "***"}, reached)
    assert save_twice_and_test("as_object", {field: {"X-Key": "planted-2"}}) == ({field: {"X-Key": "***"}}, reached)
    assert not save_twice_and_test("wrong_key", {field: {"X-Key": "another"}})[1]["status"]

    _, as_released = save_twice_and_test("as_released", {"headers": '{"X-Key": "planted-3"}'})
    assert as_released["status"], as_released
    assert f"Move its value to the extra {field}" in as_released["message"]
