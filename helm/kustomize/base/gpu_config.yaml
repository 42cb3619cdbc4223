# Every key is optional: see docs/configuration.md.
watch: cluster
