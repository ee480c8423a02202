"""The stand-in's HTTP side: logins, the resource manager, the run history and blob storage."""

import asyncio
import base64
import copy
import json
import math
import re
import secrets
import threading
import time
from dataclasses import dataclass

import pendulum
from aiohttp import web

from tests.support.azure.answers import Answers
from tests.support.azure.certificates import server_context
from tests.support.azure.runs import ENDED, Run, node_count

SUBSCRIPTION = "00000000-0000-0000-0000-000000000000"
TENANT, CLIENT = "11111111-1111-1111-1111-111111111111", "22222222-2222-2222-2222-222222222222"
WORKSPACE = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/rg/providers/Microsoft.MachineLearningServices/workspaces/ws"
_CREATE_ONLY = ("command", "resources", "distribution", "inputs", "outputs", "limits", "codeId", "properties")


@dataclass
class Fault:
    pattern: str
    """Of the method and the path."""
    answer: int | str
    """A status; "slow"; or "drop", which carries the request out and then cuts the connection."""
    times: float = 1
    retry_after: int | None = None
    code: str | None = None
    """The error code of a storage account."""
    struck: bool = False


def refusal(status, message, code="UserError", inner=None, headers=None):
    more = [{"type": "InnerError", "info": {"value": {"code": "BadArgument", "innerError": {"code": inner}}}}]
    body = {"error": {"code": code, "message": message, "details": [], "additionalInfo": more if inner else []}}
    return web.json_response(body, status=status, headers=headers)


def _moment(seconds):
    return seconds and pendulum.from_timestamp(seconds).format("YYYY-MM-DDTHH:mm:ss.SSSSSS") + "0+00:00"


class AzureService:
    def __init__(self, folder):
        self.folder, self.secret = folder, secrets.token_hex(12)
        self.answers, self.faults = Answers(), []
        self.hold = None
        self.lacks_quota = False
        """The status in which jobs stay."""
        self.failure_text = "Execution failed."
        self.token_seconds = self.signature_seconds = 3600
        self.runs, self.deleted, self.assets = {}, set(), {}
        self.tokens, self.signatures, self.logins = {}, {}, []
        self.requests, self.throttled, self.connections = [], 0, set()
        self.cluster = {"minNodeCount": 0, "maxNodeCount": 4, "nodeIdleTimeBeforeScaleDown": "PT3M20S"}
        self.cluster_errors, self.cluster_changed_at = None, 0
        self.computes = {"gpus"}
        """The names of the clusters, which are all alike."""
        self.other_computes = []
        self.roles = [{"actions": ["*"], "notActions": []}]
        self.identity_error = None
        """The status and the body with which the endpoint of a managed identity answers."""
        self._budget, self._budget_at = 250, time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._server = web.AppRunner(self._application(), access_log=None, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._server.setup())
        self._loop.run_until_complete(web.TCPSite(self._server, "127.0.0.1", 0, ssl_context=server_context()).start())
        self.url = f"https://127.0.0.1:{self._server.addresses[0][1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        for run in list(self.runs.values()):
            run.end_now()
        asyncio.run_coroutine_threadsafe(self._server.cleanup(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def stored(self, uri):
        """Where a datastore's path is mounted. A real mount point may well have a space in it."""
        return self.folder / "data stores" / re.sub(r"^azureml://datastores/|/paths", "", uri).rstrip("/")

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for _, line in self.requests)

    def _application(self):
        application = web.Application(middlewares=[self._gate], client_max_size=2**28)
        job, history = WORKSPACE + "/jobs/{name}", "/history/v1.0" + WORKSPACE
        for method, path, handler in [
            ("GET", "/{tenant}/v2.0/.well-known/openid-configuration", self._openid),
            ("POST", "/{tenant}/oauth2/v2.0/token", self._log_in),
            ("GET", "/identity", self._managed_identity),
            ("GET", WORKSPACE, self._workspace),
            ("GET", "/discovery", self._discovery),
            ("GET", WORKSPACE + "/codes/{name}/versions", self._no_versions),
            ("POST", WORKSPACE + "/codes/{name}/versions/1/startPendingUpload", self._start_upload),
            ("PUT", WORKSPACE + "/{kind:codes|environments}/{name}/versions/{version}", self._put_asset),
            ("GET", WORKSPACE + "/environments/{name}/versions", self._newest_environment),
            ("GET", WORKSPACE + "/data/{name}", self._data_asset),
            ("GET", WORKSPACE + "/data/{name}/versions/{version}", self._data_version),
            ("GET", WORKSPACE + "/datastores", self._list_datastores),
            ("GET", WORKSPACE + "/datastores/{name}", self._get_datastore),
            ("POST", WORKSPACE + "/datastores/{name}/listSecrets", self._datastore_secrets),
            ("GET", WORKSPACE + "/providers/Microsoft.Authorization/permissions", self._permissions),
            ("GET", WORKSPACE + "/computes", self._list_computes),
            ("PUT", job, self._put_job),
            ("GET", job, self._get_job),
            ("GET", WORKSPACE + "/jobs", self._list_jobs),
            ("POST", job + "/cancel", self._cancel),
            ("GET", WORKSPACE + "/computes/{name}", self._get_compute),
            ("PATCH", WORKSPACE + "/computes/{name}", self._patch_compute),
            ("GET", history + "/runs/{name}/details", self._details),
            ("GET", history + "/experiments/{experiment}/runs/{name}/artifacts/prefix/contentinfo", self._artifacts),
            ("PATCH", history + "/experiments/{experiment}/runs/{name}", self._patch_run),
            ("*", "/blob/{path:.*}", self._blob),
            ("GET", "/logs/{name}/{path:.*}", self._log),
        ]:
            application.router.add_route(method, path, handler)
        return application

    @web.middleware
    async def _gate(self, request, handler):
        line = f"{request.method} {request.path}"
        self.requests.append((time.monotonic(), line))
        self.connections.add(request.transport and request.transport.get_extra_info("peername"))
        fault = next((one for one in self.faults if one.times > 0 and re.search(one.pattern, line)), None)
        if fault:
            fault.times, fault.struck = fault.times - 1, True
            if fault.answer == "slow":
                await asyncio.sleep(5)
            elif fault.answer != "drop":
                headers = {"Retry-After": fault.retry_after, "x-ms-error-code": fault.code}
                return refusal(fault.answer, "As asked.", headers={n: str(v) for n, v in headers.items() if v})
        reply = self._refusal_at_the_door(request) or await handler(request)
        if request.path.startswith("/subscriptions") and request.method == "GET":
            reply.headers["x-ms-ratelimit-remaining-subscription-reads"] = str(int(self._budget))
        if fault and fault.answer == "drop":
            request.transport.abort()
        return reply

    def _refusal_at_the_door(self, request):
        if request.path.startswith(("/blob", "/logs")):
            is_signed = self.signatures.get(request.query.get("sig"), 0) > time.time()
            if not is_signed or "Authorization" in request.headers:
                return web.Response(status=403, headers={"x-ms-error-code": "AuthenticationFailed"})
        if not request.path.startswith(("/subscriptions", "/history")):
            return None
        if self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "), 0) < time.time():
            return refusal(401, "The access token is invalid or has expired.", "ExpiredAuthenticationToken")
        if request.path.startswith("/history"):
            return None
        if not re.fullmatch(r"\d{4}-\d\d-\d\d(-preview)?", request.query.get("api-version", "")):
            return refusal(400, "The api-version query parameter is required.", "MissingApiVersionParameter")
        if request.method == "GET":
            now = time.monotonic()
            self._budget, self._budget_at = min(250, self._budget + 25 * (now - self._budget_at)), now
            if self._budget < 1:
                self.throttled += 1
                return refusal(429, "Too many reads.", "TooManyRequests", headers={"Retry-After": "2"})
            self._budget -= 1
        return None

    async def _openid(self, request):
        base = f"{self.url}/{request.match_info['tenant']}"
        ends = {
            "token_endpoint": "oauth2/v2.0/token",
            "authorization_endpoint": "oauth2/v2.0/authorize",
            "issuer": "v2.0",
        }
        return web.json_response({name: f"{base}/{end}" for name, end in ends.items()})

    async def _log_in(self, request):
        form = {**request.query, **await request.post()}
        proofs = {**form, "identity_header": request.headers.get("X-IDENTITY-HEADER")}
        way = next(
            (n for n in ("client_secret", "client_assertion", "identity_header") if proofs.get(n) == self.secret), None
        )
        if way is None or form.get("client_id") != CLIENT:
            said = {"error": "invalid_client", "error_description": "AADSTS7000215: Invalid client secret provided."}
            return web.json_response(said, status=401)
        self.logins.append(way)
        audience = form.get("resource") or form["scope"].removesuffix("/.default")
        parts = [{"alg": "none"}, {"tid": TENANT, "aud": audience, "jti": secrets.token_hex(8)}]
        token = (
            ".".join(base64.urlsafe_b64encode(json.dumps(one).encode()).decode().rstrip("=") for one in parts) + ".c2ln"
        )
        self.tokens[token] = time.time() + self.token_seconds
        times = {"expires_in": self.token_seconds, "expires_on": str(int(self.tokens[token]))}
        return web.json_response({"access_token": token, "token_type": "Bearer", "resource": audience, **times})

    async def _managed_identity(self, request):
        if self.identity_error:
            return web.Response(status=self.identity_error[0], text=self.identity_error[1])
        return await self._log_in(request)

    def _page(self, request, items):
        start = int(request.query.get("$skip", 0))
        end = start + self.answers.page_size
        link = str(request.url.update_query({"$skip": end})) if end < len(items) else None
        return web.json_response({"value": items[start:end], "nextLink": link})

    async def _permissions(self, request):
        return self._page(request, self.roles)

    async def _workspace(self, request):
        properties = {"discoveryUrl": f"{self.url}/discovery"}
        return web.json_response({"id": WORKSPACE, "name": "ws", "location": "eastus", "properties": properties})

    async def _discovery(self, request):
        return web.json_response({"api": self.url})

    async def _no_versions(self, request):
        return web.json_response({"value": []})

    async def _newest_environment(self, request):
        if request.match_info["name"] == "missing":
            return refusal(404, "The environment container was not found.")
        own = {"id": f"{request.path}/7", "name": "7", "systemData": {"createdAt": _moment(time.time())}}
        return web.json_response({"value": [{**own, "properties": {"image": "example.com/python"}}]})

    async def _data_asset(self, request):
        properties = {"dataType": "uri_folder", "latestVersion": "3"}
        return web.json_response({"id": request.path, "name": request.match_info["name"], "properties": properties})

    async def _data_version(self, request):
        own = {
            "id": request.path,
            "name": request.match_info["version"],
            "systemData": {"createdAt": _moment(time.time())},
        }
        uri = f"azureml://datastores/assets/paths/{request.match_info['name']}"
        return web.json_response({**own, "properties": {"dataType": "uri_folder", "dataUri": uri}})

    def _datastore(self, name):
        # The SDK puts the account's name at the start of a URL, so this name keeps an upload on this server.
        account = {"accountName": f"{self.url.removeprefix('https://')}/blob/account", "containerName": name}
        own = {"datastoreType": "AzureBlob", "isDefault": True, "credentials": {"credentialsType": "AccountKey"}}
        return {"id": f"{WORKSPACE}/datastores/{name}", "name": name, "properties": {**account, **own}}

    async def _get_datastore(self, request):
        return web.json_response(self._datastore(request.match_info["name"]))

    async def _list_datastores(self, request):
        return self._page(request, [self._datastore("workspaceblobstore")])

    async def _datastore_secrets(self, request):
        return web.json_response({"secretsType": "Sas", "sasToken": self._signed("").partition("?")[2]})

    def _signed(self, path):
        self.signatures[signature := secrets.token_hex(8) + "+/="] = time.time() + self.signature_seconds
        return f"{self.url}/{path}?sv=2019-07-07&sig={signature[:-3]}%2B%2F%3D"

    async def _start_upload(self, request):
        container = f"blob/{request.match_info['name']}"
        credential = {"credentialType": "SAS", "sasUri": self._signed(container)}
        return web.json_response(
            {"blobReferenceForConsumption": {"blobUri": f"{self.url}/{container}", "credential": credential}}
        )

    async def _blob(self, request):
        store, is_datastore, rest = request.match_info["path"].partition("account.blob.invalid/")
        path = self.stored(rest) if is_datastore else self.folder / "blobs" / store
        if request.method != "PUT":
            return web.Response(status=404, headers={"x-ms-error-code": "BlobNotFound"})
        if "comp" in request.query:
            return web.Response()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(await request.read())
        return web.Response(status=201)

    async def _put_asset(self, request):
        self.assets[request.path] = properties = (await request.json())["properties"]
        own = {
            "id": request.path,
            "name": request.match_info["version"],
            "systemData": {"createdAt": _moment(time.time())},
        }
        return web.json_response({**own, "properties": properties}, status=201)

    async def _put_job(self, request):
        name, body = request.match_info["name"], (await request.json())["properties"]
        if old := self.runs.get(name):
            if not self.answers.same_put_succeeds or any(old.body.get(key) != body.get(key) for key in _CREATE_ONLY):
                return refusal(400, "A job property cannot be changed.", inner="JobPropertyImmutable")
            old.tags = body.get("tags") or {}
            return web.json_response(self.record(old))
        if problem := self._problem(name, body):
            return refusal(400, problem)
        run = self.runs[name] = Run(self, name, body)
        record = self.record(run)
        run.begin()
        return web.json_response(record, status=201)

    def _problem(self, name, body):
        count, spread, resources = node_count(body), body.get("distribution") or {}, body.get("resources") or {}
        computes = [f"{WORKSPACE}/computes/{name}" for name in self.computes]
        labels = [body.get("tags") or {}, body.get("properties") or {}]
        texts = [value for table in [*labels, body.get("environmentVariables") or {}] for value in table.values()]
        used = re.findall(r"\$\{\{\s*(\w+)\.(\w+)", body["command"])
        is_too_many = body.get("computeId") and count > self.cluster["maxNodeCount"]
        checks = {
            "The name is invalid.": not re.fullmatch(r"[A-Za-z0-9][\w-]{0,254}", name),
            "The subscription has too little quota for this VM family.": self.lacks_quota,
            "The name has been used.": name in self.deleted and not self.answers.deleted_name_is_free,
            "instanceCount is invalid.": type(count) is not int or count < 1,
            "There are more nodes than the cluster has.": is_too_many and not self.answers.too_many_nodes_wait,
            "Unknown compute target.": body.get("computeId") not in (None, *computes),
            "MPI needs processCountPerInstance.": spread.get("distributionType") == "Mpi" and len(spread) < 2,
            "shmSize is invalid.": not re.fullmatch(r"\d+[bkmg]", resources.get("shmSize") or "2g"),
            "A value is not text.": not all(isinstance(value, str) for value in texts),
            "Too many or too long tags or properties.": any(
                len(table) > 50 or any(len(k) > 100 or len(str(v)) > 1000 for k, v in table.items()) for table in labels
            ),
            "The command is too long.": len(body["command"]) > self.answers.longest_command,
            "The command has an unknown placeholder.": any(key not in body.get(side, {}) for side, key in used),
            "The code was not uploaded.": body.get("codeId") not in (None, *self.assets),
            "No environment exists for this name.": "/environments/missing/" in body["environmentId"],
        }
        return next((problem for problem, is_wrong in checks.items() if is_wrong), None)

    def record(self, run):
        artifacts = f"azureml://datastores/workspaceartifactstore/ExperimentRun/dcid.{run.name}"
        default = {"uri": artifacts, "mode": "ReadWriteMount", "jobOutputType": "uri_folder"}
        studio = {"jobServiceType": "Studio", "endpoint": f"https://studio.invalid/runs/{run.name}?wsid={WORKSPACE}"}
        properties = {**copy.deepcopy(run.body), "status": run.status, "tags": run.tags, "services": {"Studio": studio}}
        properties["outputs"] = {**properties.get("outputs", {}), "default": default}
        own = {
            "id": f"{WORKSPACE}/jobs/{run.name}",
            "name": run.name,
            "systemData": {"createdAt": _moment(run.created)},
        }
        return {**own, "properties": properties}

    async def _get_job(self, request):
        run = self.runs.get(request.match_info["name"])
        return web.json_response(self.record(run)) if run else refusal(404, "The job was not found.")

    async def _list_jobs(self, request):
        wanted = dict(pair.partition("=")[::2] for pair in request.query.get("properties", "").split(",") if pair)
        runs = [
            run
            for run in sorted(self.runs.values(), key=lambda run: run.created, reverse=self.answers.newest_first)
            if all(key in (own := run.body["properties"]) and value in ("", own[key]) for key, value in wanted.items())
        ]
        return self._page(request, [self.record(run) for run in runs])

    async def _cancel(self, request):
        if not (run := self.runs.get(request.match_info["name"])):
            return refusal(404, "The job was not found.")
        if run.status == "Finalizing" or (run.status in ENDED and not self.answers.cancel_of_finished_succeeds):
            return refusal(400, "The run is in terminal status, it can't be canceled.", inner="RunInTerminalStatus")
        if run.status not in ENDED:
            run.cancel()
        later = {"Location": f"{self.url}/operations/1", "Retry-After": "600"}
        return web.Response(status=202, headers=later) if self.answers.cancel_is_long_running else web.Response()

    async def _get_compute(self, request):
        name = request.match_info["name"]
        return web.json_response(self._compute(name)) if name in self.computes else web.Response(status=404)

    async def _list_computes(self, request):
        return self._page(request, [*map(self._compute, sorted(self.computes)), *self.other_computes])

    def _compute(self, name):
        busy = sum(node_count(run.body) for run in self.runs.values() if run.status == "Running")
        idle = 0 if self.cluster_errors else max(0, self.cluster["minNodeCount"] - busy)
        is_updating = time.time() - self.cluster_changed_at < 1
        own = {"vmSize": "STANDARD_NC6", "scaleSettings": self.cluster, "errors": self.cluster_errors}
        counts = {"idleNodeCount": idle, "runningNodeCount": busy, "leavingNodeCount": 1}
        now = {"currentNodeCount": idle + busy + 1, "nodeStateCounts": counts, "allocationState": "Steady"}
        properties = {
            "computeType": "AmlCompute",
            "provisioningState": "Succeeded",
            "properties": {**own, **(dict.fromkeys(now) if is_updating else now)},
        }
        return {"id": f"{WORKSPACE}/computes/{name}", "name": name, "properties": properties}

    async def _patch_compute(self, request):
        own = (await request.json())["properties"]["properties"]
        scale = own.get("scaleSettings", {})
        if len(own) != 1 or scale.keys() != self.cluster.keys() or scale["minNodeCount"] > scale["maxNodeCount"]:
            return refusal(400, "Only whole and valid scale settings can be changed.")
        self.cluster, self.cluster_changed_at = scale, time.time()
        return web.json_response({"name": "gpus"}, headers={"Azure-AsyncOperation": f"{self.url}/operations/2"})

    async def _details(self, request):
        if not (run := self.runs.get(request.match_info["name"])):
            return refusal(404, "The run was not found.")
        names = self._log_names(run)
        if not self.answers.details_list_every_rank:
            names = [name for name in names if not re.search(r"_(process|node)_0*[1-9]", name)]
        times = {"startTimeUtc": _moment(run.started), "endTimeUtc": _moment(run.ended)}
        details = {
            "runId": run.name,
            "status": run.status,
            "logFiles": {name: self._signed(f"logs/{run.name}/{name}") for name in names},
            "error": {"error": run.error} if run.error and run.status == "Failed" else None,
            "warnings": [{"message": message} for message in run.warnings],
        }
        return web.json_response({**details, **(times if self.answers.details_have_times else {})})

    def _log_names(self, run):
        is_listed = not self.answers.logs_are_listed_late or time.time() > (run.ended or math.inf) + 1
        return sorted(str(path.relative_to(run.folder)) for path in run.folder.glob("*logs/**/*.txt") if is_listed)

    async def _artifacts(self, request):
        run = self.runs.get(request.match_info["name"])
        if not run or request.match_info["experiment"] != run.body["experimentName"]:
            return refusal(404, "The run was not found.")
        names = [name for name in self._log_names(run) if name.startswith(request.query["path"])]
        files = [{"path": name, "contentUri": self._signed(f"logs/{run.name}/{name}")} for name in names]
        return self._page(request, files)

    async def _patch_run(self, request):
        run = self.runs[request.match_info["name"]]
        tags = (await request.json())["tags"]
        if request.match_info["experiment"] != run.body["experimentName"] or max(map(len, tags.values())) > 1000:
            return refusal(400, "The run is not in that experiment, or a tag is too long.")
        run.tags = {**run.tags, **tags}
        return web.json_response({"runId": run.name})

    async def _log(self, request):
        path = self.folder / "runs" / request.match_info["name"] / request.match_info["path"]
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"]).groups())
        with path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(first)
            data = file.read(max(0, min(last + 1, size) - first))
        if first > size or (first == size and self.answers.range_at_end_is_416):
            return web.Response(status=416)
        self.requests.append((time.monotonic(), f"sent {len(data)}"))
        return web.Response(
            status=206, body=data, headers={"Content-Range": f"bytes {first}-{first + len(data) - 1}/{size}"}
        )
