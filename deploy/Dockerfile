# From the top of the repository: docker build -f deploy/Dockerfile -t evolve .
FROM python:3.12-slim

# Git, pytest and the `github` extra are for `evolve serve --github`. Debian drops old versions, so Git has no pin.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends git && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/evolve/
COPY src /opt/evolve/src
RUN pip install --no-cache-dir --constraint /opt/evolve/constraints.txt "/opt/evolve[serve,redis,otel,github]" pytest \
    && useradd --create-home --uid 10001 evolve \
    && install -d -o evolve -g evolve /project

USER 10001
# Aider's environment is built now, so that a container needs no package index.
RUN python -c "import asyncio; from evolve.proposers.llm.aider.environment import build; asyncio.run(build(print))" \
    && rm -rf /home/evolve/.cache/uv

# Tasks, tokens, the audit log and the default database are in /project/.evolve.
WORKDIR /project
VOLUME /project
ENV EVOLVE_LOG_FORMAT=json
EXPOSE 8765
HEALTHCHECK --interval=30s --timeout=20s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/ready')"]
CMD ["evolve", "serve", "--host", "0.0.0.0", "--port", "8765"]
