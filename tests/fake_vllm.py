"""A small stand-in for a vLLM server, and a real one behind the same few methods. Both listen on loopback."""

import json
import os
import random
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
SUCCESS = "Success: LoRA adapter changed."  # as plain text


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
    """It has the traps of the real one's CPU build. Its `processes` share the weights, as with --data-parallel-size.

    `faults` maps a route, or "any", to what befalls its next requests: None, a status, a status and headers, a change
    of the answer, or "html", "cut", "dropped" or "delayed".
    """

    def __init__(self, model, *, lora=False, processes=1, parallel=None, **settings):
        self.model, self.lora, self.settings, self.port = model, lora, settings, free_port()
        self.url, self.lock, self.faults, self.requests = f"http://127.0.0.1:{self.port}", threading.RLock(), {}, []
        self.parallel = {"_api_process_count": processes} | (parallel or {})
        self.logins, self.answered, self.tokens, self.random = set(), [], 0, random.Random(0)

    def reset(self):
        """What a restart does, with no moment in which it is away."""
        self.network = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).eval()
        self.network.lm_head.weight = torch.nn.Parameter(self.network.lm_head.weight.clone())  # a reload misses it
        self.instances = [f"{time.time_ns()}{n}" for n in range(self.parallel["_api_process_count"])]
        self.adapters = {}

    def start(self):
        self.reset()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.logins.add(self.headers.get("authorization"))
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
                status, headers, text = server.respond(self.path.partition("?")[0], body)
                if status:
                    with suppress(ConnectionError):  # the client has given up
                        self.send_response_only(status)
                        for name, value in headers.items():
                            self.send_header(name, value)
                        self.end_headers()
                        self.wfile.write(text.encode())

            do_POST = do_GET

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

    def respond(self, route, body):
        if route == "/metrics":
            return 200, {}, self.metrics()
        with self.lock, torch.no_grad():
            self.requests.append(route)
            fault = (self.faults.get(route) or self.faults.get("any") or [None]).pop(0)
            if isinstance(fault, int | tuple):
                return *(fault if isinstance(fault, tuple) else (fault, {})), '{"error": "a fault"}'
            if fault == "html":
                return 200, {"content-type": "text/html"}, "<html>Back soon</html>"
            status, answer = getattr(self, route.rpartition("/")[2])(body)
            if route == "/v1/completions" and fault in (None, "delayed"):
                self.answered.append(body)
            answer = fault(answer) if callable(fault) else answer
        time.sleep(0.05 * (fault == "delayed"))
        text = answer if isinstance(answer, str) else json.dumps(answer)
        return None if fault == "dropped" else status, {}, text[: len(text) // 2] if fault == "cut" else text

    def metrics(self):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}\nprocess_cpu_seconds_total {time.time()}\n'

    def server_info(self, _):
        served = {"model": str(self.model), "max_model_len": MAX_LENGTH, "dtype": "torch.float32"}
        served |= {"logprobs_mode": "processed_logprobs"}
        lora = {"max_lora_rank": 16} if self.lora else None
        config = {"model_config": served | self.settings, "lora_config": lora, "parallel_config": self.parallel}
        return 200, {"vllm_config": config | {"instance_id": self.random.choice(self.instances)}}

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
        return 200, SUCCESS

    def unload_lora_adapter(self, body):
        return (200, SUCCESS) if self.adapters.pop(body["lora_name"], None) else (404, {"error": "no such adapter"})

    def completions(self, body):
        network = self.network if body["model"] == str(self.model) else self.adapters.get(body["model"])
        if network is None:
            return 404, {"error": "no such model"}
        if body["n"] > 1 and not body["temperature"]:
            return 400, {"error": "n must be 1 when using greedy sampling"}
        generators = [torch.Generator().manual_seed(body["seed"] + index) for index in range(body["n"])]
        rows, logprobs = torch.tensor([body["prompt"]] * body["n"]), []
        for _ in range(min(body["max_tokens"], MAX_LENGTH - len(body["prompt"]))):
            scores = (network(rows, logits_to_keep=1).logits[:, -1] / (body["temperature"] or 1)).log_softmax(-1)
            drawn = [torch.multinomial(row.exp(), 1, generator=g) for row, g in zip(scores, generators, strict=True)]
            tokens = torch.stack(drawn) if body["temperature"] else scores.argmax(-1, keepdim=True)
            rows = torch.cat([rows, tokens], 1)
            logprobs.append(scores.gather(1, tokens))
        pairs = zip(rows[:, len(body["prompt"]) :].tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
        return 200, {"choices": [choice(body, index, *pair) for index, pair in enumerate(pairs)]}


def choice(body, index, ids, logprobs):
    def stops_at(end):
        return ids[end - 1] in body["stop_token_ids"] or any(s in tokenizer().decode(ids[:end]) for s in body["stop"])

    end = next(filter(stops_at, range(1, len(ids) + 1)), None)
    kept = {"token_ids": ids[:end], "logprobs": {"token_logprobs": logprobs[:end]}}
    return kept | {"index": index, "finish_reason": "stop" if end else "length"}
