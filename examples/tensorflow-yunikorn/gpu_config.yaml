pod:
  scheduler: {kind: yunikorn, queue: root.training}
