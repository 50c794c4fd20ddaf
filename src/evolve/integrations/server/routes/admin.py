"""The routes of tokens and of the audit log."""

from typing import Any

from fastapi import APIRouter, Request

from evolve.integrations.server.auth import Access, Holder
from evolve.integrations.server.middleware import Admin, Viewer, token_of
from evolve.integrations.server.schemas import Audited, Limit, NewToken, Offset, Page, Secret, Token, page


def admin_routes(access: Access) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["access"])

    @router.get("/me")
    async def get_holder(holder: Viewer) -> Holder:
        return holder

    @router.post("/session", include_in_schema=False)
    def exchange_link(_: Admin, request: Request) -> Secret:
        return Secret(token=access.exchange(token_of(request)))

    @router.get("/tokens", response_model=Page[Token])
    def list_tokens(_: Admin, offset: Offset = 0, limit: Limit = 50) -> Any:
        tokens = access.tokens()
        return page(tokens[offset : offset + limit], offset, limit, len(tokens))

    @router.post("/tokens", status_code=201)
    def create_token(_: Admin, token: NewToken, request: Request) -> Secret:
        secret = Secret(token=access.create(token.name, token.role))
        request.state.subject = f"{token.name} {token.role}"
        return secret

    @router.delete("/tokens/{name}", status_code=204)
    def revoke_token(_: Admin, name: str) -> None:
        """Its open streams end too."""
        access.revoke(name)

    @router.get("/audit", response_model=Page[Audited])
    def list_audit(_: Admin, offset: Offset = 0, limit: Limit = 50) -> Any:
        """Every change and every refusal, newest first."""
        entries, total = access.audit(offset, limit)
        return page(entries, offset, limit, total)

    return router
