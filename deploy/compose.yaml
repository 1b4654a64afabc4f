# Everything on one host. See docs/deploy.md.
name: aida

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

x-aida: &aida
  <<: *confined
  image: aida-gateway
  pull_policy: never # The gateway service builds it.
  depends_on:
    migrate: {condition: service_completed_successfully}

x-settings: &settings
  AIDA_DATABASE_URL: postgresql://aida@postgres/aida
  PGPASSWORD: ${POSTGRES_PASSWORD:?}
  AIDA_DEFAULT_ISSUER: ${AIDA_DEFAULT_ISSUER:-}
  AIDA_ISSUER_ALIASES: ${AIDA_ISSUER_ALIASES:-}
  AIDA_TIMEZONE: ${AIDA_TIMEZONE:-}

services:
  postgres:
    <<: *confined
    image: postgres:17
    user: postgres
    # A failed statement and an error's detail can quote a record.
    command: [postgres, --log_error_verbosity=terse, --log_min_error_statement=panic]
    environment:
      POSTGRES_USER: aida
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck: # Over TCP, since the image's first start runs a short-lived server on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=aida]
      interval: 5s
      start_period: 2m
    shm_size: 256m
    tmpfs: [/tmp, "/run/postgresql:mode=1777"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]

  migrate:
    <<: *aida
    command: [migrate]
    restart: "no"
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}
    networks: [database]

  triton:
    <<: *confined
    image: aida-triton
    pull_policy: build
    build: {context: .., dockerfile: deploy/images/Dockerfile, target: triton}
    environment:
      AIDA_TRITON_KEY: ${AIDA_TRITON_KEY:?}
    shm_size: 2g
    tmpfs: [/tmp]
    volumes: ["models:/models:ro"]
    networks: [inference]

  gateway:
    <<: *aida
    pull_policy: build
    build: {context: .., dockerfile: deploy/images/Dockerfile, target: gateway}
    command: [serve, --listen, "0.0.0.0:50051", --http, "0.0.0.0:8443"]
    environment:
      <<: *settings
      AIDA_ACCESS: /etc/aida/access/access.toml
      AIDA_TRITON_URL: dns:///triton:8001
      AIDA_TRITON_KEY: ${AIDA_TRITON_KEY:?}
    healthcheck: # Its certificate does not name loopback.
      test:
        - CMD
        - python
        - -c
        - >-
          import ssl, urllib.request as web;
          web.urlopen("https://127.0.0.1:8443/readyz", context=ssl._create_unverified_context())
      interval: 10s
      start_period: 10m
    # Docker opens a published port past the host's firewall, so it takes a choice to leave loopback.
    ports: ["${PUBLISH_ON:-127.0.0.1}:50051:50051", "${PUBLISH_ON:-127.0.0.1}:8443:8443"]
    volumes: ["${ACCESS_FOLDER:?}:/etc/aida/access:ro", "models:/models", /tmp]
    networks: [default, database, inference]

  kafka-feed:
    <<: *aida
    profiles: [kafka]
    command:
      - feed
      - kafka
      - --config=/etc/aida/kafka/consumer.properties
      - --topic=ehr.fhir
      - --topic=ehr.hl7
    environment: *settings
    volumes: ["${KAFKA_FOLDER:-/etc/aida/kafka}:/etc/aida/kafka:ro"]
    networks: [default, database]

networks:
  database: {internal: true}
  inference: {internal: true}

volumes:
  models:
  postgres:
