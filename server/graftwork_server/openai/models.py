"""`/v1/models`."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return Json({"object": "list", "data": await _cards(Service.of(request))})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    for card in await _cards(Service.of(request)):
        if card["id"] == name:
            return Json(card)
    raise HTTPException(404, "No model has that name. /v1/models lists those that are served.")


async def _cards(service: Service) -> list[dict[str, Any]]:
    """An adapter's id is what a request gives as `model` to use it."""
    base, adapters = _card(service), await run_in_threadpool(service.engine.list_lora_adapters)
    return [base] + [
        base | {"id": f"{base['id']}:{name}", "root": path, "parent": base["id"]}
        for name, path in adapters.items()
    ]


def _card(service: Service) -> dict[str, Any]:
    model = service.engine.model_info
    return {
        "id": model.served_model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "sglang",  # Gateways tell from this which dialect the server speaks.
        "root": model.served_model_name,
        "parent": None,
        "max_model_len": model.context_length,
    }
