"""Draining and resuming a node from the command line."""


def test_a_node_can_be_named_with_its_pool(lab):
    name = f"local/{lab.json('nodes')[0]['name']}"
    lab("node", "drain", name)
    assert lab.json("nodes")[0]["state"] == "closed"
    assert lab("node", "resume", name).stderr == ""
    assert lab.json("nodes")[0]["state"] == "up"
