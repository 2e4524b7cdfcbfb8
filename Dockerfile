# The gateway in a container. CI does not build this file. See docs/reference/gateway.md.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/evalship && /opt/evalship/bin/pip install --no-cache-dir "/source[redis,postgres,otel]"

FROM python:3.13-slim
COPY --from=build /opt/evalship /opt/evalship
RUN useradd --uid 10001 evalship && install -d -o evalship -m 700 /state
ENV PATH="/opt/evalship/bin:$PATH" EVALSHIP_HOME=/state
USER 10001
WORKDIR /app
VOLUME /state
EXPOSE 8787
# An empty ProxyHandler keeps the check away from any http_proxy that the container is given.
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8787/healthz')"]
ENTRYPOINT ["evalship", "serve", "--host", "0.0.0.0"]
