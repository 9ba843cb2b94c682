"""What the server runs, and how busy it is."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from graftwork import Engine, __version__
from graftwork_server.errors import FieldError
from graftwork_server.options import KEY_OPTIONS
from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    service = Service.of(request)
    own = asdict(service.options)
    hidden = {name: "<hidden>" for name in KEY_OPTIONS if own[name] is not None}
    return Json(await service.engine.async_get_server_info() | own | hidden)


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(request: Request) -> Response:
    engine = Service.of(request).engine
    info = await engine.async_get_server_info()
    same = ("model_path", "tokenizer_path", "served_model_name", "weight_version")
    preferred = info["preferred_sampling_params"]
    if isinstance(preferred, dict):
        preferred = json.dumps(preferred)  # Routers read it as text.
    return Json(
        {name: info[name] for name in same}
        | {
            "preferred_sampling_params": preferred,
            "model_type": engine.model_info.model_type,
            "architectures": [engine.model_info.architecture],
            "is_generation": not engine.model_info.is_embedding,
            "has_image_understanding": engine.model_info.takes_images,
            "has_audio_understanding": False,
        }
    )


@router.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    # By way of the loop, since another worker may just have updated the weights.
    info = await Service.of(request).engine.async_get_server_info()
    return Json({"weight_version": info["weight_version"]})


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    """`include` is accepted, and every answer has the `core` part."""
    found = await _read_loads(Service.of(request).engine)
    if (rank := request.query_params.get("dp_rank")) is not None:
        found = [load for load in found if str(load["dp_rank"]) == rank]
        if not found:
            raise FieldError("dp_rank", "names no replica that is serving.")
    totals = {
        "total_running_reqs": sum(load["num_running_reqs"] for load in found),
        "total_waiting_reqs": sum(load["num_waiting_reqs"] for load in found),
        "total_tokens": sum(load["num_total_tokens"] for load in found),
    }
    now = datetime.now(UTC).isoformat()
    return Json({"timestamp": now, "version": __version__, "loads": found, "aggregate": totals})


@router.get("/get_load")
async def old_loads(request: Request) -> Response:
    return Json(
        [
            {
                "dp_rank": load["dp_rank"],
                "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
                "num_waiting_reqs": load["num_waiting_reqs"],
                "num_tokens": load["num_total_tokens"],
            }
            for load in await _read_loads(Service.of(request).engine)
        ]
    )


async def _read_loads(engine: Engine) -> list[dict[str, Any]]:
    info = await engine.async_get_server_info()
    return [
        {
            "dp_rank": state.get("dp_rank", 0),
            "num_running_reqs": state["num_running_reqs"],
            "num_waiting_reqs": state["num_waiting_reqs"],
            "num_used_tokens": state["num_used_tokens"],
            "num_total_tokens": state["num_used_tokens"] + state["num_waiting_tokens"],
            "max_total_num_tokens": state["memory_usage"]["token_capacity"],
            "token_usage": state["num_used_tokens"] / state["memory_usage"]["token_capacity"],
            "gen_throughput": state["last_gen_throughput"],
            "max_running_requests": info["max_running_requests"],
        }
        for state in info["internal_states"]
    ]


async def read_states(engine: Engine) -> dict[int, Any]:
    """That of each replica that serves, by rank."""
    states = (await engine.async_get_server_info())["internal_states"]
    return {state.get("dp_rank", 0): state for state in states}
