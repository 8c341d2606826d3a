"""A small stand-in for a vLLM server, and a real one behind the same few methods. Both listen on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import torch
from helpers import tokenizer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

MAX_LENGTH = 128


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RealServer:
    def __init__(self, model, *, lora=False):
        self.model, self.lora, self.port = model, lora, free_port()
        self.url, self.log = f"http://127.0.0.1:{self.port}", Path(f"{model}.log")

    def start(self):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment |= {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        environment |= {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_HOST_IP": "127.0.0.1",
        }
        command = [os.environ.get("VLLM_PYTHON", sys.executable), "-m", "vllm.entrypoints.openai.api_server"]
        command += ["--model", str(self.model), "--host", "127.0.0.1", "--port", str(self.port), "--dtype", "float32"]
        command += ["--enforce-eager", "--max-model-len", str(MAX_LENGTH), "--generation-config", "vllm"]
        command += ["--logprobs-mode", "processed_logprobs", *["--enable-lora"] * self.lora]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        return self

    def wait(self):
        for _ in range(600):
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{self.url}/health").is_success:
                    return self
            time.sleep(1)
        raise TimeoutError

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class FakeServer:
    """It has the traps of the real one's CPU build. `faults` maps a route to statuses, or to a change of its answer."""

    def __init__(self, model, *, lora=False, **settings):
        self.model, self.lora, self.settings, self.port = model, lora, settings, free_port()
        self.url, self.lock, self.faults, self.requests = f"http://127.0.0.1:{self.port}", threading.Lock(), {}, []
        self.logins = set()

    def start(self):
        self.network = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).eval()
        self.network.lm_head.weight = torch.nn.Parameter(self.network.lm_head.weight.clone())  # a reload misses it
        self.instance, self.adapters, server = str(time.time_ns()), {}, self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.logins.add(self.headers.get("authorization"))
                size = int(self.headers.get("content-length", 0))
                with server.lock, torch.no_grad():
                    status, answer = server.answer(
                        self.path.partition("?")[0], json.loads(self.rfile.read(size) or "{}")
                    )
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.http = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})(
            ("127.0.0.1", self.port), Handler
        )
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def wait(self):
        return self

    def kill(self):
        self.http.shutdown()
        self.http.server_close()

    def answer(self, route, body):
        self.requests.append(route)
        fault = self.faults.get(route)
        if fault and not callable(fault):
            return fault.pop(0), {"error": "a fault"}
        status, answer = getattr(self, route.rpartition("/")[2])(body)
        return status, fault(answer) if fault else answer

    def server_info(self, _):
        served = {"model": str(self.model), "max_model_len": MAX_LENGTH, "dtype": "torch.float32"}
        served |= {"logprobs_mode": "processed_logprobs"}
        lora = {"max_lora_rank": 16} if self.lora else None
        config = {"model_config": served | self.settings, "lora_config": lora, "instance_id": self.instance}
        return 200, {"vllm_config": config}

    def models(self, _):
        adapters = [{"id": name, "parent": str(self.model)} for name in self.adapters]
        return 200, {"data": [{"id": str(self.model), "parent": None}, *adapters]}

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        if not (files := list(Path(body["kwargs"]["weights_path"]).glob("*.safetensors"))):
            return 500, {"error": "no weights"}
        for file in files:
            self.network.load_state_dict(load_file(file), strict=False)
        return 200, {"results": [None]}

    def reset_prefix_cache(self, _):
        return 200, {"success": True}

    def load_lora_adapter(self, body):
        from peft import PeftModel

        base = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        self.adapters[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"]).eval()
        return 200, "Success"

    def unload_lora_adapter(self, body):
        return (200, "Success") if self.adapters.pop(body["lora_name"], None) else (404, {"error": "no such adapter"})

    def completions(self, body):
        network = self.network if body["model"] == str(self.model) else self.adapters.get(body["model"])
        if network is None:
            return 404, {"error": "no such model"}
        if body["n"] > 1 and not body["temperature"]:
            return 400, {"error": "n must be 1 when using greedy sampling"}
        return 200, {"choices": [self.choice(network, body, index) for index in range(body["n"])]}

    def choice(self, network, body, index):
        generator, ids, logprobs, reason = torch.Generator().manual_seed(body["seed"] + index), [], [], "length"
        while reason == "length" and len(ids) < min(body["max_tokens"], MAX_LENGTH - len(body["prompt"])):
            logits = network(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            scores = (logits / (body["temperature"] or 1)).log_softmax(-1)
            token = torch.multinomial(scores.exp(), 1, generator=generator) if body["temperature"] else scores.argmax()
            ids.append(token.item())
            logprobs.append(scores[token].item())
            if ids[-1] in body["stop_token_ids"] or any(
                text in tokenizer().decode(ids) for text in body.get("stop", ())
            ):
                reason = "stop"
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
