"""Small traces, one in each format."""

# On 4 CPUs the second job waits for the first, the third fits before it, and the fourth does not.
SWF = """\
; Version: 2.2
; MaxProcs: 4
1  0 0 1000 2 -1 -1 2 1000 -1 1 1 1 -1 -1 -1 -1 -1
2 10 0  500 4 -1 -1 4 2000 -1 1 2 1 -1 -1 -1 -1 -1
3 20 0   50 2 -1 -1 2   60 -1 1 3 2 -1 -1 -1 -1 -1
4 30 0 2500 2 -1 -1 2 3000 -1 1 1 1 -1 -1 -1 -1 -1
"""

CSV = """\
timestamp,duration,num_gpus,gpu_time,cluster
2024-01-01 00:10:00,600.5,4,2402.0,speech
2024-01-01 00:00:00,3600.0,2,7200.0,vision
"""

SACCT = """\
JobID|User|Account|Submit|Start|End|Timelimit|AllocTRES|JobName
7|ann|vision|2024-01-01T00:00:00|2024-01-01T00:05:00|2024-01-01T01:05:00|02:00:00|cpu=8,gres/gpu:a100=2,gres/gpu=2|train
7.batch||vision|2024-01-01T00:05:00|2024-01-01T00:05:00|2024-01-01T01:05:00||cpu=8,gres/gpu=2|batch
8_1|bob|speech|2024-01-01T00:10:00|2024-01-01T01:00:00|2024-01-01T01:00:30|UNLIMITED|cpu=1,gres/gpu:t4=1|eval
9|bob|speech|2024-01-01T00:20:00|None|2024-01-01T00:25:00|1-00:00:00||cancelled
10|bob|speech|2024-01-01T00:20:00|2024-01-01T00:25:00|Unknown|1-00:00:00|cpu=1|running
"""
