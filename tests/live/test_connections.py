import json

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
