FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path crates/farspan --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --home-dir /var/lib/farspan farspan \
    && install -d -o farspan -m 700 /var/lib/farspan
COPY --from=build /out/bin/farspan /usr/bin/farspan
COPY packaging/farspan.toml /etc/farspan/farspan.toml
ENV STATE_DIRECTORY=/var/lib/farspan
USER 10001
VOLUME /var/lib/farspan
HEALTHCHECK CMD ["farspan", "status"]
ENTRYPOINT ["farspan"]
CMD ["run"]
