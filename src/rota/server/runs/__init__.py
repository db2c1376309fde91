"""Runs. A run is a job, an array or a reservation, from its submission to its end.

submit/           turns a request into a waiting run; receipts.py adds the warnings and notes for its submitter
service.py        cancels, holds, releases and requeues runs; stopping.py ends one in any state
changes.py        changes a run after it was submitted
arrays.py         makes an array's tasks
dependencies.py   lets a run into the queue once its dependencies are met
explanations.py   says why a run is in its state
search.py         searches runs and spending
damage.py         handles damaged records
output/           logs, artifacts, metrics and resource use
routes.py         the API; views.py makes its replies, and pages/ has the console's pages
"""
