"""The routes of tokens and of the audit log."""

from typing import Any

from fastapi import APIRouter, Request

from evolve.integrations.server.auth import AccessStore, Holder
from evolve.integrations.server.middleware import Admin, Viewer, token_of
from evolve.integrations.server.schemas import AuditEntry, Limit, NewToken, Offset, Page, Secret, Token, build_page


def build_admin_routes(access: AccessStore) -> APIRouter:
    """Build the routes of tokens and of the audit log."""
    router = APIRouter(prefix="/api", tags=["access"])

    @router.get("/me")
    async def get_holder(holder: Viewer) -> Holder:
        """Return the name and role of this request's token."""
        return holder

    @router.post("/session", include_in_schema=False)
    def exchange_link(_: Admin, request: Request) -> Secret:
        """Replace the token of the owner's link with a new one."""
        return Secret(token=access.exchange(token_of(request)))

    @router.get("/tokens", response_model=Page[Token])
    def list_tokens(_: Admin, offset: Offset = 0, limit: Limit = 50) -> Any:
        """List the tokens' names and roles, oldest first."""
        tokens = access.list_tokens()
        return build_page(tokens[offset : offset + limit], offset, limit, len(tokens))

    @router.post("/tokens", status_code=201)
    def create_token(_: Admin, token: NewToken, request: Request) -> Secret:
        """Create a token. It is shown only in this response."""
        secret = Secret(token=access.create(token.name, token.role))
        request.state.subject = f"{token.name} {token.role}"
        return secret

    @router.delete("/tokens/{name}", status_code=204)
    def revoke_token(_: Admin, name: str) -> None:
        """Revoke a token, and end its open streams."""
        access.revoke(name)

    @router.get("/audit", response_model=Page[AuditEntry])
    def list_audit(_: Admin, offset: Offset = 0, limit: Limit = 50) -> Any:
        """List the changes and the refusals, newest first."""
        entries, total = access.read_audit(offset, limit)
        return build_page(entries, offset, limit, total)

    return router
