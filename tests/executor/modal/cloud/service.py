"""The calls of Modal's API that the executor makes the client use. Any other is answered `UNIMPLEMENTED`."""

import asyncio
import base64
import hashlib
import inspect
import json
import shutil
import socket
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from aiohttp import web
from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import StatusDetailsCodecBase
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from .images import Builder, Image
from .sandboxes import Sandbox

_CLAIMS = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + 86400}).encode()).decode()
_TOKEN = f"e30.{_CLAIMS}.loopback"


class _Details(StatusDetailsCodecBase):
    """The client's own codec cannot be imported before the client is pointed here."""

    def encode(self, status, message, details):
        encoded = api.RPCStatus(code=status.value, message=message)
        for detail in details:
            encoded.details.add().Pack(detail, type_url_prefix="type.modal.com/")
        return encoded.SerializeToString()

    def decode(self, status, message, data):
        raise NotImplementedError


class Cloud:
    """Serves from a thread of its own. Methods named as Modal's calls take a request and give its response's fields."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="cloud-"))
        (self.folder / "store").mkdir()
        self.builder = Builder(self.folder)
        self._mounts, self._secrets, self._images, self._sandboxes = {}, {}, {}, {}
        self.reset()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._listen())

    def reset(self):
        """Forget the faults and the records, but not the images and the uploads."""
        self.calls = Counter()
        self.sandboxes = []
        self.built = []
        self.images_asked_for = []
        self.mounted = {}
        """The stored file for each uploaded path."""
        self.chunks_read = 0
        self.quota = None
        self.retry_after = None
        """With these seconds, a refusal for the quota tells the client to keep trying."""
        self.refusals = {}
        """A status for each call that fails."""
        self.may_answer_creation = threading.Event()
        self.may_answer_creation.set()

    @property
    def running(self):
        return [sandbox for sandbox in self.sandboxes if not sandbox.ended]

    def end_all(self, how):
        """`TIMEOUT` is an expiry, and `TERMINATED` a pre-emption."""

        async def end():
            for sandbox in (ending := self.running):
                sandbox.end(how)
            await asyncio.gather(*(sandbox.finished for sandbox in ending))

        self._call(end())

    def drop_streams(self):
        for sandbox in self.running:
            self._loop.call_soon_threadsafe(sandbox.drop)

    def stop(self):
        self.end_all("TERMINATED")
        shutil.rmtree(self.folder, ignore_errors=True)

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self):
        calls, blobs = (socket.create_server(("127.0.0.1", 0), backlog=512) for _ in range(2))
        calls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url, self._blob_url = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (calls, blobs))
        self._server = Server([self], status_details_codec=_Details())
        await self._server.start(sock=calls)
        application = web.Application(client_max_size=1 << 30)
        application.router.add_put("/{name}", self._put_blob)
        await (runner := web.AppRunner(application)).setup()
        await web.SockSite(runner, blobs).start()

    def __mapping__(self):
        services = (*api.DESCRIPTOR.services_by_name.values(), *router.DESCRIPTOR.services_by_name.values())
        methods = [method for service in services for method in service.methods if hasattr(self, method.name)]
        return {f"/{method.containing_service.full_name}/{method.name}": self._handler(method) for method in methods}

    def _handler(self, method):
        request_type, response_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        answer = getattr(self, method.name)
        streams = inspect.isasyncgenfunction(answer)

        async def handle(stream):
            request = await stream.recv_message()
            self.calls[method.name] += 1
            if status := self.refusals.get(method.name):
                raise GRPCError(status, "refused by the test")
            if streams:
                async for fields in answer(request):
                    await stream.send_message(response_type(**fields))
            else:
                await stream.send_message(response_type(**(await answer(request) or {})))

        cardinality = Cardinality.UNARY_STREAM if streams else Cardinality.UNARY_UNARY
        return Handler(handle, cardinality, request_type, response_type)

    async def AppGetOrCreate(self, request):
        return {"app_id": "ap-1"}

    async def EnvironmentGetOrCreate(self, request):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}},
        }

    async def AuthTokenGet(self, request):
        return {"token": _TOKEN}

    async def SecretGetOrCreate(self, request):
        self._secrets[name := f"st-{len(self._secrets)}"] = dict(request.env_dict)
        return {"secret_id": name}

    def _stored(self, name):
        return self.folder / "store" / name

    async def MountBatchedCheckExistence(self, request):
        missing = [name for name in request.sha256_hex_hashes if not self._stored(name).exists()]
        return {"missing_sha256_hex_hashes": missing}

    async def BlobCreate(self, request):
        name = f"bl-{base64.b64decode(request.content_sha256_base64).hex()}"
        return {"blob_ids": [name], "upload_urls": {"items": [f"{self._blob_url}/{name}"]}}

    async def _put_blob(self, request):
        self._stored(request.match_info["name"]).write_bytes(content := await request.read())
        return web.Response(headers={"ETag": f'"{hashlib.md5(content).hexdigest()}"'})

    async def MountPutFile(self, request):
        content = self._stored(request.data_blob_id).read_bytes() if request.data_blob_id else request.data
        self._stored(request.sha256_hex).write_bytes(content)
        return {"exists": True}

    async def MountGetOrCreate(self, request):
        files = {file.filename: (self._stored(file.sha256_hex), file.mode) for file in request.files}
        self._mounts[name := f"mo-{_digest(sorted(files.items()))}"] = files
        self.mounted |= {path: stored for path, (stored, _) in files.items()}
        return {"mount_id": name, "handle_metadata": {"content_checksum_sha256_hex": name}}

    async def ImageGetOrCreate(self, request):
        asked = request.image
        commands, env = list(asked.dockerfile_commands), self._env(asked.secret_ids)
        base = next((each.image_id for each in asked.base_images), None)
        name = f"im-{_digest([commands, base, asked.context_mount_id, sorted(env.items())])}"
        self.images_asked_for += commands
        if (image := self._images.get(name)) and image.building.done() and not image.failure:
            return {"image_id": name, "result": _result("SUCCESS")}
        if not image or image.failure:
            self.built.append(image := Image(commands))
            self._images[name] = image
            building = self.builder.build(image, self._images.get(base), self._mounts.get(asked.context_mount_id), env)
            image.building = asyncio.create_task(building)
        return {"image_id": name}

    async def ImageJoinStreaming(self, request):
        image = self._images[request.image_id]
        await asyncio.shield(image.building)
        yield {"task_logs": [{"data": image.log}], "entry_id": "1"}
        yield {"result": _result("FAILURE", exception=image.failure) if image.failure else _result("SUCCESS")}

    async def ImageFromId(self, request):
        return {"image_id": request.image_id}

    async def ImageBuildChainGet(self, request):
        now = {"seconds": int(time.time())}
        step = {"builder_app_id": "ap-2", "builder_task_id": request.image_id, "started_at": now, "finished_at": now}
        return {"build_steps": [step]}

    async def AppFetchLogs(self, request):
        lines = self._images[request.task_id].log.splitlines(keepends=True)[-request.limit :]
        return {"batches": [{"items": [{"data": line, "file_descriptor": 1} for line in lines]}]}

    def _env(self, secret_ids, sources=()):
        tables = [self._secrets[name] for name in secret_ids]
        tables += [self._secrets[each.secret_id] if each.secret_id else each.env.contents for each in sources]
        return {name: value for table in tables for name, value in table.items()}

    async def _create(self, definition, env):
        if self.quota is not None and len(self.running) >= self.quota:
            policy = [api.RPCRetryPolicy(retry_after_secs=self.retry_after)] if self.retry_after else None
            raise GRPCError(Status.RESOURCE_EXHAUSTED, f"This workspace may run {self.quota} containers", policy)
        if definition.resources.gpu_config.gpu_type not in ("", "A10G"):
            raise GRPCError(Status.INVALID_ARGUMENT, f"{definition.resources.gpu_config.gpu_type} is not a GPU type")
        number = f"{len(self._sandboxes):022}"
        self._sandboxes[number] = sandbox = Sandbox(definition, env)
        self.sandboxes.append(sandbox)
        network = definition.network_access.network_access_type != api.NetworkAccess.BLOCKED
        await asyncio.shield(sandbox.start(self._images[definition.image_id], self.folder / number, network=network))
        while not self.may_answer_creation.is_set():
            await asyncio.sleep(0.01)
        return number

    def _sandbox(self, name):
        return self._sandboxes[name[3:25]]

    def _reachable(self, name):
        sandbox = self._sandbox(name)
        if sandbox.ended or sandbox.dropped:
            raise GRPCError(Status.NOT_FOUND, "The task cannot be reached")
        return sandbox

    async def SandboxCreate(self, request):
        return {"sandbox_id": f"sb-{await self._create(request.definition, self._env(request.definition.secret_ids))}"}

    async def SandboxCreateV2(self, request):
        env = self._env(request.definition.secret_ids, getattr(request, "secret_sources", ()))
        number = await self._create(request.definition, env | dict(request.ephemeral_secrets.contents))
        return {"sandbox_id": f"sb-{number}000V", "task_id": f"ta-{number}000V"}

    async def SandboxGetTaskId(self, request):
        return {"task_id": f"ta-{request.sandbox_id[3:]}"}

    async def TaskGetCommandRouterAccess(self, request):
        return {"jwt": _TOKEN, "url": self.url}

    async def SandboxTerminate(self, request):
        self._sandbox(request.sandbox_id).end("TERMINATED")

    SandboxGetCommandRouterAccess, SandboxTerminateV2 = TaskGetCommandRouterAccess, SandboxTerminate

    async def SandboxStdinWrite(self, request):
        await self._reachable(request.sandbox_id).entry.write(request.input)

    async def SandboxStdinWriteV2(self, request):
        await self._reachable(request.task_id).entry.write(request.data, request.offset)

    async def TaskExecStart(self, request):
        await self._reachable(request.task_id).execute(request.exec_id, request.command_args)

    async def TaskExecStdinWrite(self, request):
        try:
            await self._reachable(request.task_id).executions[request.exec_id].write(request.data, request.offset)
        except ConnectionError as error:
            raise GRPCError(Status.FAILED_PRECONDITION, "The input is closed") from error

    async def TaskExecStdioRead(self, request):
        sandbox = self._sandbox(request.task_id)
        is_error = request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDERR
        async for chunk in sandbox.executions[request.exec_id].outputs[is_error].chunks(request.offset):
            self.chunks_read += 1
            yield {"data": chunk}
        self._reachable(request.task_id)


def _result(status, **fields):
    return {"status": f"GENERIC_STATUS_{status}", **fields}


def _digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:22]
