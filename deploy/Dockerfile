# The server. From the root of the repository: docker build --file deploy/Dockerfile --tag rota .
FROM python:3.12-slim-bookworm

# ssh is for pools on Slurm.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /tmp/rota/
COPY src /tmp/rota/src
RUN python3 -m venv /opt/rota \
    && /opt/rota/bin/pip install --no-cache-dir '/tmp/rota[kubernetes,postgres,query]' \
    && rm -rf /tmp/rota

ENV PATH=/opt/rota/bin:$PATH ROTA_HOME=/var/lib/rota
VOLUME /var/lib/rota
EXPOSE 8470
# The server does not reap orphans, as a first process must.
ENTRYPOINT ["tini", "--"]
CMD ["rota", "server", "run"]
