"""`/v1/models`."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return Json({"object": "list", "data": [_card(Service.of(request))]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    card = _card(Service.of(request))
    if name != card["id"]:
        raise HTTPException(404, "No model has that name. /v1/models lists the one served.")
    return Json(card)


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
