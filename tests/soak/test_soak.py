from soak import soak


def test_a_short_soak():
    metrics = soak(seconds=10, num_clients=200, num_requests=48, seed=2)
    pressures = ("num_preemptions", "prefix_cache_hits", "mm_cache_queries")
    assert all(metrics[f"vllm:{name}_total"] > 0 for name in pressures)
    assert metrics["qwick:cancelled_requests_total"] > 0
