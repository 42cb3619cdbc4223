# Give the hub this too, so that it can say whom the nodes are for. With no groups, no notebook gets them.
reservations:
  - {name: inference, groups: []}
