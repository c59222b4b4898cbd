"""Streams a chat from a model of the hub, kills the model's process in mid-answer, and goes on reading.

Start the server on this machine with `shoal serve --model distilbert/distilgpt2`, or with a chat model of your choice.
"""

import argparse
import os
import signal

import openai
import requests

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilgpt2")
parser.add_argument("--url", default="http://localhost:8000")
options = parser.parse_args()

instances = requests.get(f"{options.url}/shoal/status", timeout=30).json()["instances"]
(pid,) = [instance["pid"] for instance in instances if instance["model"] == options.model]
client = openai.OpenAI(base_url=f"{options.url}/v1", api_key="none", max_retries=0)
messages = [{"role": "user", "content": "Once upon a time, a small fish"}]
chunks = client.chat.completions.create(
    model=options.model, messages=messages, max_tokens=60, temperature=0.7, stream=True
)
for number, chunk in enumerate(chunks):
    print(chunk.choices[0].delta.content, end="", flush=True)
    if number == 5:
        os.kill(pid, signal.SIGKILL)
        print(f" [killed process {pid}]", end="", flush=True)
print(f"\n[finished: {chunk.choices[0].finish_reason}]")
