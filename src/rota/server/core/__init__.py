"""The use cases, and the loop that applies policy. The only writer of state.

`core` puts the parts together, and `live` is the one place where a run changes. The rest, by subject:

Taking a run in     submissions, terms, backlogs, shipments
Waiting             queue, arrays, dependencies, deferrals, routing, spills
Planning            scheduler, weighing, standing, admissions, outlook, explanations
Running             attempts, launches, listening, stopping, drains, containers
Acting on a run     runs, changes, streams, entrances, guests, notebooks, artifacts
Reservations        reservations, tenancy, reclaiming, idleness, vigils
Money and limits    limits, pricing, ledger, metering, clock_steps, recaps
People              directory, people, teams, accounts, permissions, audit
Signing in          callers, tokens, sessions, identities, keys
Machines            pools, sites, computes, enforcement, doctor, own_clusters/
What runs use       images, secrets, buckets, workspaces, volumes, attachments, files
Manifests           resources, kinds, owned, workflows, executions, timetable, services/
Looking back        searches, browsing, reports, samples, metrics, gauges, retention
Telling people      notifications, outbox
"""
