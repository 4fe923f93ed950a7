"""What `test_ray.py` runs. It writes what it saw to seen.json."""

import json
import os
import runpy
import signal
import socket
from contextlib import chdir, redirect_stdout
from http.client import HTTPConnection
from io import StringIO
from pathlib import Path

import numpy as np
import ray
from ray import serve

import sporeling.ray


class Fatal:
    """A device that takes the side branch, and kills its process in mid-run when it first meets row 13."""

    name = "fatal"

    def __init__(self, grave):
        self.grave = Path(f"{grave}.died").absolute()

    def decline(self, node):
        return None if node.op.kind == "Neg" else "leaves it to the CPU"

    def compile(self, graph):
        def run(x):
            if 13 in x[:, 0] and not self.grave.exists():
                self.grave.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return [-x]

        return run


def listen_on_loopback():
    """Serve has no setting for this: each replica would listen on every interface."""
    from grpc.aio._server import Server

    add = Server.add_insecure_port
    Server.add_insecure_port = lambda server, address: add(server, address.replace("[::]", "127.0.0.1"))


def through_data():
    rows = [{"id": number, "data": np.float64([number, 0, 0])} for number in range(40)]
    options = {"batch_size": 5, "columns": {"x": "data"}, "keep": ["id"]}
    dataset = ray.data.from_items(rows, override_num_blocks=4)
    answered = sporeling.ray.predict(dataset, "model.onnx", devices=[Fatal("data"), "cpu"], **options)
    return {"rows": [[row["id"], np.asarray(row["y"]).tolist()] for row in answered.take_all()]}


def start_serve():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    return port


def through_serve(port):
    handle = serve.run(sporeling.ray.deployment("model.onnx", max_batch=4, devices=[Fatal("serve"), "cpu"]))
    responses = [handle.remote({"x": np.float32([[number, 0, 0]])}) for number in range(20)]
    seen = {"answers": [response.result()["y"].tolist() for response in responses], "http": []}
    try:
        handle.remote({"x": [[1]]}).result()
    except sporeling.InputError as error:
        seen["refusal"] = str(error.cause)
    for feeds in ({"x": [[2, 0, 0]]}, {"x": [[1]]}):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/", json.dumps(feeds))
        reply = connection.getresponse()
        seen["http"].append([reply.status, json.load(reply)])
    return seen


def through_the_manual():
    """What each example prints. They find this Ray and its Serve running, and so start none of their own."""
    assert ray.is_initialized()
    printed = []
    with chdir("manual"):
        for example in sorted(Path().glob("example*.py")):
            with redirect_stdout(StringIO()) as output:
                runpy.run_path(str(example))
            printed.append(output.getvalue())
    return {"printed": printed}


if __name__ == "__main__":
    # Even without a dashboard, Ray starts a server whose only work is usage statistics.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    small = {"num_cpus": 1, "object_store_memory": 100 << 20, "_system_config": {"enable_metrics_collection": False}}
    local = {"_node_ip_address": "127.0.0.1", "runtime_env": {"worker_process_setup_hook": listen_on_loopback}}
    ray.init("local", include_dashboard=False, log_to_driver=False, **small, **local)
    try:
        seen, port = through_data(), start_serve()
        seen |= through_the_manual() | through_serve(port)
        seen["deaths"] = sorted(path.stem for path in Path().glob("*.died"))
        Path("seen.json").write_text(json.dumps(seen))
    finally:
        ray.shutdown()
