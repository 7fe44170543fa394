"""Requests that cost the most to refuse or to answer."""

import json

ASK = [{"role": "user", "content": "Hi"}]


def held_to(schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": ASK, "max_tokens": 4, "enable_thinking": False, "response_format": wanted}


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def patterns(count):
    return {"patternProperties": {f"^p{n}_[a-z]+$": {"type": "null"} for n in range(count)}}


def optional(count):
    properties = {f"p{n}": {"type": "integer"} for n in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def post(client, body, **more):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = {"Content-Type": "application/json"}
    return client.http.post(route, content=json.dumps(body), headers=headers, **more)
