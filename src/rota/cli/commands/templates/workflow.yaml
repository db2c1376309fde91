name: features
version: v1
type: workflow
workflow:
  schedule: # without one, it runs when it is applied; `rota workflow start features` runs it now
    cron: "30 2 * * *"
    timezone: Europe/Berlin
    concurrencyPolicy: Forbid # or Allow, or Replace, while an earlier execution goes on
  dag:
    - name: extract
      spec:
        compute: runnable-default
        resources:
          requests: {cpu: 500m, memory: 256Mi} # and gpu: 1, or gpu: "A100:2"
        run: seq 100 > "$ROTA_WORKSPACE/numbers"
    - name: count
      dependencies: [extract]
      retry: {count: 2}
      spec:
        time: 10m
        envs: {UNIT: lines}
        run: echo "$(wc -l < "$ROTA_WORKSPACE/numbers") $UNIT"
