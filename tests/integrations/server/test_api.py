import json
import shutil
import ssl
import subprocess

import httpx
import pytest
from people import KEY, SCRIPT, User, eventually
from prometheus_client.parser import text_string_to_metric_families
from redis_server import RedisServer
from scripted import answer
from service import served

OPEN = {"/health", "/ready"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("service") / "project")
    user.write('{"proposer": "builtin", "executor": "local"}', "evolve.json")
    return user.folder


@pytest.fixture(scope="module")
def service(folder):
    with served(folder, "--allow-host", "evolve.example") as service:
        service.task = service.start(SCRIPT, iterations=40, seed=1, workers=1)
        eventually(lambda: service.stage(service.task) == "completed")
        yield service


def bearer(token):
    return {"Authorization": f"Bearer {token}" if token else ""}


def events(response):
    fields = (line.partition(": ") for line in response.iter_lines())
    return (json.loads(value) for name, _, value in fields if name == "data")


def test_every_route_needs_a_token_and_its_role(service):
    roles = [None, "viewer", "operator", "admin"]
    tokens = {role: role and service.token_for(f"some-{role}", role) for role in roles}
    routes = {(method, path) for path, each in service.get("/openapi.json").json()["paths"].items() for method in each}
    assert len(routes) > 20
    for method, route in sorted({*routes, ("post", "/api/session")}):
        least = (
            "admin"
            if route.startswith(("/api/tokens", "/api/audit", "/api/session"))
            else "viewer"
            if method == "get"
            else "operator"
        )
        path = route.format(run=service.task, task=service.task, number=0, name="nobody")
        for role in roles:
            with service.stream(
                method, path, headers=bearer(tokens[role]), json={} if method == "post" else None
            ) as got:
                is_refused = route not in OPEN and roles.index(role) < roles.index(least)
                assert (
                    got.status_code == (403 if role else 401) if is_refused else got.status_code in (200, 404, 409, 422)
                ), (method, route, role)


def test_a_finished_task_gives_its_result_patch_and_paged_programs(service):
    result, run = service.get(f"/api/tasks/{service.task}/result").json(), f"/api/runs/{service.task}"
    assert result["improved"] and result["metrics"]["improvement"] > 0 and "def answer" in result["code"]
    assert "-    return 1\n" in service.get(f"{run}/patch").text
    numbers, offset = [], 0
    while offset is not None:
        page = service.get(f"{run}/programs", params={"offset": offset, "limit": 7}).json()
        numbers, offset = numbers + [item["number"] for item in page["items"]], page["next"]
    assert sorted(numbers) == list(range(41))
    assert service.task in [each["run"] for each in service.get("/api/runs").json()["items"]]


def test_events_stream_to_the_end_and_from_where_a_client_left_off(service):
    with service.stream("GET", f"/api/runs/{service.task}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        whole = list(events(response))
    with service.stream("GET", f"/api/runs/{service.task}/events", headers={"Last-Event-ID": "9"}) as response:
        assert list(events(response)) == whole[10:]
    assert (whole[0]["type"], whole[-1]["type"]) == ("RunStarted", "RunEnded")


@pytest.mark.parametrize(
    "method, path, body, status, named",
    [
        ("POST", "/api/tasks", "{}", 422, "The field `code` is missing."),
        ("POST", "/api/tasks", '{"code": 5}', 422, "The field `code` must be text."),
        ("POST", "/api/tasks", '{"code": "x", "gaol": ""}', 422, "The field `gaol` is not known."),
        ("POST", "/api/tasks", '{"code": ', 422, "The body is not valid JSON."),
        ("POST", "/api/tasks", '{"code": "\\ud800"}', 422, "code"),
        ("POST", "/api/tasks", '{"code": "x = 1"}', 422, "`code`"),
        ("POST", "/api/tasks", '{"code": "x", "files": {"/etc/x": ""}}', 422, "`files`"),
        ("POST", "/api/tasks", '{"code": "x", "settings": {"executor": "unsandboxed"}}', 422, "`executor`"),
        ("POST", "/api/tasks", '{"code": "x", "settings": {"iterations": -1}}', 422, "iterations"),
        ("POST", "/api/tasks", '{"code": "x", "settings": {"seed": %s}}' % ("[" * 700 + "]" * 700), 422, "settings"),
        ("POST", "/api/runs/{run}/guidance", '{"text": " "}', 422, "The field `text` is empty."),
        ("POST", "/api/runs/{run}/guidance", '{"text": "Late"}', 409, "has ended"),
        ("POST", "/api/runs/{run}/questions", '{"text": "Why?"}', 409, "needs a model"),
        ("POST", "/api/tokens", '{"name": "a b", "role": "viewer"}', 422, "`name`"),
        ("POST", "/api/tokens", '{"name": "a", "role": "king"}', 422, "The field `role` must be 'viewer', "),
        ("GET", "/api/runs?limit=0", None, 422, "The parameter `limit` must be at least 1."),
        ("GET", "/api/runs?limit=few", None, 422, "The parameter `limit` must be a whole number."),
        ("POST", "/api/runs/{run}/guidance", '{"text": "%s"}' % ("x" * 4001), 422, "Give at most 4,000 characters."),
        ("POST", "/api/runs/{run}/guidance", "[]", 422, "The body must be a JSON object"),
        ("POST", "/api/runs/{run}/guidance", b'"\xff"', 400, "Send JSON in UTF-8."),
        ("GET", "/api/runs/a-b", None, 422, "`run` is not in the right form."),
        ("GET", "/api/nothing", None, 404, "There is nothing at this address."),
        ("DELETE", "/api/tasks", None, 405, "does not take that method."),
        ("GET", "/api/runs/nothing", None, 404, "no run"),
        ("GET", "/api/runs/nothing/watch", None, 404, "no run"),
        ("GET", "/api/runs/{run}/programs/999", None, 404, "0 to 40"),
        ("GET", "/api/tasks/%2e%2e", None, 404, "no task"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_told_its_fault(service, method, path, body, status, named):
    headers = {"Content-Type": "application/json"}
    got = service.request(method, path.format(run=service.task), content=body, headers=headers)
    assert got.status_code == status and named in got.json()["detail"], got.text


def test_a_large_body_is_refused_however_it_is_sent(service):
    chunks = [b'{"code": "', *[b"x" * 100_000] * 22, b'"}']
    for content in (b"".join(chunks), iter(chunks)):
        assert (
            service.post("/api/tasks", content=content, headers={"Content-Type": "application/json"}).status_code == 413
        )


def test_another_host_or_origin_is_refused(service):
    def status(**headers):
        return service.get("/api/me", headers=headers).status_code

    assert [status(Host=name) for name in ("other.example", "localhost.other.example:1", "evolve.example:443")] == [
        400,
        400,
        200,
    ]
    assert [status(Origin=place) for place in ("https://other.example", "null", "http://127.0.0.1:1")] == [403] * 3
    assert [status(Origin=place) for place in (service.url.rstrip("/"), "https://evolve.example")] == [200] * 2


def test_a_token_is_stored_hashed_and_revoking_it_ends_its_stream(service, folder, monkeypatch):
    monkeypatch.chdir(folder)
    user = User(folder)
    token = user.types("evolve", "token", "create", "ci-reader").stdout.strip()
    with service.stream("GET", f"/api/runs/{service.task}/watch", headers=bearer(token)) as response:
        stream = events(response)
        assert next(stream)["stage"] == "completed"
        assert service.post("/api/tasks", json={}, headers=bearer(token)).status_code == 403
        user.types("evolve", "token", "revoke", "ci-reader")
        assert list(stream) == []
    assert service.get("/api/me", headers=bearer(token)).status_code == 401
    assert not any(token.encode() in file.read_bytes() for file in folder.glob(".evolve/*.*"))
    audit = [(each["action"], each["status"]) for each in service.get("/api/audit?limit=200").json()["items"]]
    assert audit[:4] == [
        ("GET /api/me", 401),
        ("token revoke ci-reader", 204),
        ("POST /api/tasks", 403),
        ("token create ci-reader viewer", 201),
    ]
    assert audit[-1] == (f"POST /api/tasks {service.task}", 201)


def test_metrics_count_the_candidates_and_the_docs_need_no_other_host(service):
    families = text_string_to_metric_families(service.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert sum(each.value for each in samples if each.name == "evolve_candidates_total") == 40
    assert [each.value for each in samples if each.name == "evolve_check_passing"] == [1, 1, 1]
    assert "swagger-ui" in (docs := service.get("/docs").text) and "https://" not in docs


def test_the_rate_is_limited_for_each_token_over_tls(user):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout k.pem -out c.pem -subj /CN=t"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), check=True, capture_output=True)
    trusting = ssl.create_default_context(cafile="c.pem")
    with served(user.folder, "--rate", 5, "--tls-cert", "c.pem", "--tls-key", "k.pem", verify=trusting) as service:
        other = service.token_for("other", "viewer")
        got = [service.get("/api/me") for _ in range(5)]
        assert [each.status_code for each in got] == [200] * 4 + [429] and int(got[-1].headers["Retry-After"]) <= 61
        assert service.url.startswith("https") and service.get("/api/me", headers=bearer(other)).status_code == 200


def test_readiness_tries_the_database_the_executor_and_the_disk(user, tmp_path):
    user.write(
        "from evolve.executor import Executor\nclass Broken(Executor):\n    async def run(self, job): 1 / 0", "p.py"
    )
    with RedisServer(tmp_path) as redis:
        user.write(json.dumps({"database": redis.url, "executor": "p:Broken", "alert_disk_mb": 10**9}), "evolve.json")
        with served(user.folder) as service:
            ready = httpx.get(f"{service.url}ready", timeout=60, trust_env=False)
            assert (ready.status_code, ready.json()) == (503, {"database": True, "executor": False, "disk": False})
            redis.__exit__()
            eventually(lambda: not service.get("/ready").json()["database"])
            assert service.get("/health").status_code == 200
            redis.__enter__()
            eventually(lambda: service.get("/ready").json()["database"])


def test_a_task_goes_on_after_the_server_is_killed_and_questions_never_see_the_holdout(user, model):
    code = SCRIPT.replace("import evolve,", "import evolve, holdout,").replace(
        "@main_entrypoint",
        "@holdout\ndef unseen_marker():\n    print('marker')\n    return 31337 + answer()\n\n\n@main_entrypoint",
    )
    model.script(answer(3), lambda *asked: eventually(lambda: is_restarted) or answer(7))
    is_restarted = False
    with served(user.folder) as service:
        task = service.start(code, iterations=2, concurrency=1)
        eventually(lambda: len(model.requests) == 2)
        service.process.kill()
    is_restarted = True
    with served(user.folder) as service:
        eventually(lambda: service.stage(task) == "completed")
        assert service.get(f"/api/tasks/{task}/result").json()["counts"]["ok"] == 2
        model.script("It returns seven.")
        got = service.post(f"/api/runs/{task}/questions", json={"text": f"Why? {KEY}", "programs": [1]}).json()
        assert service.get(f"/api/runs/{task}").json()["conversation"] == [got]
    assert (got["question"], got["answer"]) == ("Why? [hidden]", "It returns seven.")
    assert "return 3" in (prompt := model.prompts[-1]) and "return 7" in prompt
    assert "marker" not in prompt and "3133" not in prompt and "3134" not in prompt
