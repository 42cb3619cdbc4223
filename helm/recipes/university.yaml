# Six nodes that three groups have bought, and a course. docs/university.md explains it.
config:
  accounts:
    cs101: {budget_per_month: 300}
    nlp: {budget_per_month: 2000}
    robotics: {}
    vision: {budget_per_month: 2000}
  reservations:
    - {name: nlp, groups: [nlp], node_selector: {example.org/owner: nlp}, lend: true}
    - {name: robotics, groups: [robotics], node_selector: {example.org/owner: robotics}, lend: true}
    - {name: vision, groups: [vision], node_selector: {example.org/owner: vision}, lend: true}
  warn_before: 10m
  limits:
    - {max_gpus: 0, max_duration: 8h, default_duration: 2h} # no GPU without an account
    - {groups: [nlp, robotics, vision], max_gpus: 4, max_duration: 3d}
    - {groups: [cs101], max_gpus: 1, modes: [mig, shared], gpu_hours_per_week: 10}
  models:
    A100: {price_per_hour: 1.5, per_gpu: {cpu: 7, memory: 56G}}
    L40S: {price_per_hour: 0.9, per_gpu: {cpu: 4, memory: 32G}}
    T4: {price_per_hour: 0.4}
  pod:
    images:
      "uni/python:3": "uni/python-cuda:3"
      "uni/r:4": "uni/r-cuda:4"
