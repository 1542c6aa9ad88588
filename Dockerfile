ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM ${RUN_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/shardgate /usr/local/bin/shardgate
EXPOSE 8083
ENTRYPOINT ["shardgate"]
CMD ["run", "--listen", "0.0.0.0:8083", "/etc/shardgate"]
