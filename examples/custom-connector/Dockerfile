# docker build --build-context shardgate=PATH_OF_THE_CHECKOUT --tag my-worker .
ARG BUILD_IMAGE=rust:1.95-bookworm

FROM ${BUILD_IMAGE} AS build
COPY --from=shardgate Cargo.toml Cargo.lock /shardgate/
COPY --from=shardgate framework /shardgate/framework
WORKDIR /src
COPY . .
RUN sed -i 's|path = "[^"]*/framework/|path = "/shardgate/framework/|' Cargo.toml \
    && { test -f Cargo.lock || cp /shardgate/Cargo.lock .; } \
    && cargo build --release
# The image is the program, the libraries that it links, the CA certificates and the pipeline.
RUN mkdir -p /out/usr/local/bin /out/etc/shardgate /data \
    && strip -o /out/usr/local/bin/my-worker target/release/my-worker \
    && ldd /out/usr/local/bin/my-worker | grep -o '/[^ ]*' | xargs cp --parents --dereference -t /out \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /out \
    && cp pipeline.yaml /out/etc/shardgate

FROM scratch
COPY --from=build /out /
COPY --from=build --chown=65532:65532 /data /data
USER 65532:65532
ENV PATH=/usr/local/bin DATA=/data SHARDGATE_METRICS_LISTEN=0.0.0.0:9464
EXPOSE 8083 9464
ENTRYPOINT ["my-worker"]
CMD ["run", "/etc/shardgate"]
