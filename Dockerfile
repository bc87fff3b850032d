FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -o /out/optstate ./cmd/optstate \
    && mkdir -p /out/root/data && chmod 700 /out/root/data

FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /out/optstate /usr/local/bin/optstate
COPY --from=build --chown=65532:65532 /out/root/ /
# A container's loopback is of no use outside it, so the server starts only with TLS and authentication, or
# with OPTSTATE_INSECURE=true.
ENV OPTSTATE_LISTEN=:7420 OPTSTATE_DATA=/data OPTSTATE_LOG_FORMAT=json
USER 65532:65532
VOLUME /data
EXPOSE 7420
ENTRYPOINT ["/usr/local/bin/optstate"]
CMD ["serve"]
