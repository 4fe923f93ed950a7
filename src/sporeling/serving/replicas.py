"""The two halves of a Ray Serve application: replicas that run the model, and a door that outlives them."""

from __future__ import annotations

import asyncio
import json
from typing import Any

import numpy as np
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError
from starlette.requests import Request
from starlette.responses import Response

from sporeling.errors import Error, InputError
from sporeling.serving.request import Outputs
from sporeling.serving.runner import Runner
from sporeling.serving.table import refuse_variables

_MOST_DEATHS = 3  # of one request's replicas; it may be the request that kills them
_PAUSE = 0.1  # seconds, for the news of a death to reach the router


class Replica:
    def __init__(self, model: str | bytes, options: dict[str, Any]) -> None:
        self._runner = Runner(model, **options)
        refuse_variables(self._runner._session)

    async def __call__(self, feeds: Any) -> Outputs:
        return await self._runner.run_async(feeds)

    def __del__(self) -> None:
        if hasattr(self, "_runner"):
            self._runner.close(cancel=True)  # Serve has let the requests finish


class Door:
    """Serve fails the requests that a dying replica had. A run changes nothing, so here they are sent again."""

    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas

    async def __call__(self, request: Any) -> Any:
        if not isinstance(request, Request):
            return await self._run(request)
        try:
            feeds = json.loads(await request.body())
        except (ValueError, RecursionError) as error:
            return _reply(400, {"error": f"expected the inputs as a JSON object: {error}"})
        try:
            return _reply(200, await self._run(feeds))
        except Error as error:
            return _reply(400 if isinstance(error, InputError) else 500, {"error": str(error)})

    async def _run(self, feeds: Any) -> Outputs:
        deaths = 0
        while True:
            try:
                return await self._replicas.remote(feeds)
            except (ActorDiedError, ActorUnavailableError):
                if (deaths := deaths + 1) > _MOST_DEATHS:
                    raise
                await asyncio.sleep(_PAUSE * deaths)
            except RayTaskError as error:
                raise error.cause from None


def _reply(status: int, content: Any) -> Response:
    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    return Response(json.dumps(content, default=plain), status, media_type="application/json")
