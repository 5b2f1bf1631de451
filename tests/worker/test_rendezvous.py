"""How the nodes of a job meet."""

import threading

from meshsweep.worker.nodes.rendezvous import Rendezvous


def test_a_slow_node_still_meets_the_others_when_node_0_has_little_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def first_node():
        with Rendezvous("a", 0, 2) as rendezvous:
            rendezvous.meet({"host": "n0"}, 10)

    with Rendezvous("a", 1, 2) as slow:
        first, post = threading.Thread(target=first_node), slow.post

        def post_and_stall(name, text):
            post(name, text)
            first.join(0.5)

        slow.post = post_and_stall
        first.start()
        assert [place["host"] for place in slow.meet({"host": "n1"}, 10)] == ["n0", "n1"]
    first.join()
    assert not list(tmp_path.iterdir())
