# Not a manifest: save it, and give it to `rota submit`.
name: tune
minutes_requested: 10
resources:
  cpus: 1
  memory: 1 # GB
  # accelerators: A100:1
# envs:
#   HF_TOKEN: "{{secret.HF_TOKEN}}"
# setup: pip install -r requirements.txt
run: |
  echo "Training for {{epochs}} epochs at {{learning_rate}}"
  awk 'BEGIN { print "eval/loss=" ({{learning_rate}} - 0.01) ^ 2, "progress=100" }' >> "$ROTA_METRICS"
parameters:
  epochs: 3
  learning_rate: 0.1
sweeps: # without this, it is one job
  sweep_config:
    learning_rate: [0.1, 0.01, 1e-3]
  sweep_metric: eval/loss
  lower_is_better: true
