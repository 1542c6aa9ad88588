ARG BUILD_IMAGE=rust:1.95-bookworm

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# The caches keep downloaded and compiled dependencies from one build to the next.
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/shardgate /shardgate
# The image is the program, the libraries that it links, and the CA certificates.
RUN mkdir -p /out/usr/local/bin /out/etc/shardgate /empty \
    && strip -o /out/usr/local/bin/shardgate /shardgate \
    && ldd /out/usr/local/bin/shardgate | grep -o '/[^ ]*' | xargs cp --parents --dereference -t /out \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /out \
    && echo 'shardgate:x:65532:65532::/nonexistent:/nonexistent' >/out/etc/passwd

FROM scratch
COPY --from=build /out /
# For the spool of an s3 sink, and for local checkpoints and files.
COPY --from=build --chown=65532:65532 /empty /tmp
COPY --from=build --chown=65532:65532 /empty /data
USER 65532:65532
ENV PATH=/usr/local/bin SHARDGATE_METRICS_LISTEN=0.0.0.0:9464
EXPOSE 8083 9464
HEALTHCHECK --interval=10s --timeout=3s --start-period=10s CMD ["shardgate", "health", "--api", "http://127.0.0.1:9464"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["shardgate"]
CMD ["run", "/etc/shardgate"]
