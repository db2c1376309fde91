# A bucket, as queries see it: at /depots/results. An admin adds the bucket with `rota bucket add`.
name: results
version: v1
type: depot
depot:
  bucket: results
