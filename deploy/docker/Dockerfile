# One image for a node, a gateway and a scheduler. From the repository's root:
#
#     docker build --file deploy/docker/Dockerfile --tag aenv .
#
# With `--build-context programs=DIR`, the programs in DIR are taken and nothing is compiled.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN make release && mkdir /programs && find target/release -maxdepth 1 -type f -executable -exec cp {} /programs \;

FROM scratch AS programs
COPY --from=build /programs/ /

FROM debian:bookworm-slim
# QEMU is for hosts where KVM does not work; jq and udev are for the Helm chart.
RUN apt-get update && \
    apt-get install --yes --no-install-recommends \
        ca-certificates curl debian-archive-keyring iproute2 jq kmod mmdebstrap nftables qemu-system-x86 udev && \
    rm -rf /var/lib/apt/lists/*
COPY --from=programs /aenv /aenv-blockd /aenv-cache /aenv-envd /aenv-gateway /aenv-image /aenv-keeper \
    /aenv-scheduler /aenv-server /usr/local/bin/
COPY deploy/docker/aenv-node /usr/local/bin/
COPY LICENSE /usr/share/doc/aenv/

ENV API_ADDR=0.0.0.0:8000
EXPOSE 8000
VOLUME /var/lib/aenv /var/cache/aenv
CMD ["aenv-node"]
