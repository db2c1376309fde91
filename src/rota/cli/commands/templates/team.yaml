name: vision
version: v1
type: team
team:
  weight: 2 # under fair share, twice the share of a team with 1
  # members: [alice, bob] # when given, everyone else is taken out
