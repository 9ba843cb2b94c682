"""What the server runs, and how busy it is."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from graftwork import Engine

from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()

_ONE_RANK = {"tp_size": 1, "pp_size": 1, "dp_size": 1, "disaggregation_mode": "null"}
"""What routers look for, unless a plugin declares these options."""
_SECRET_ENDINGS = ("_key", "_password", "_secret", "_token")


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    service = Service.of(request)
    info = _ONE_RANK | await service.engine.async_get_server_info() | asdict(service.options)
    return Json({name: "<hidden>" if _is_secret(name, v) else v for name, v in info.items()})


async def read_state(engine: Engine) -> Any:
    return (await engine.async_get_server_info())["internal_states"][0]


def _is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and name.endswith(_SECRET_ENDINGS)
