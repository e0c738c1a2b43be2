"""Forked processes that use obstore, beside a site that does."""

import json
import sys

import pytest

from tests.commands import output_of

# A process of its own, since other tests start obstore's runtime in this one.
SCRIPT = """
import json, sys
import obstore, torch, hsgd
from obstore.store import S3Store

options = json.loads(sys.argv[1])
sites = hsgd.Sites("s3://bucket/run", "a", quorum=1, store_options=options)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        keys = {name: value for name, value in options.items() if name != "allow_http"}
        store = S3Store("bucket", client_options={"allow_http": True}, **keys)
        try:
            obstore.put(store, "sample", b"", mode="create")
        except sys.modules["obstore.exceptions"].AlreadyExistsError:
            assert "weight" in hsgd.load_mean(sites)
            return torch.tensor([float(bytes(obstore.get(store, "sample").bytes()))])

model = torch.nn.Linear(1, 1)
inner = torch.optim.SGD(model.parameters())
optimizer = hsgd.HSGD(inner, [hsgd.Level(1)], model=model, sites=sites)
workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
for batch in torch.utils.data.DataLoader(Data(), **workers):
    model(batch).sum().backward()
    optimizer.step()
    print(int(batch))
optimizer.close()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="loaders fork only there")
def test_loader_workers_read_through_obstore(server):
    server.objects["sample"] = b"7"
    assert output_of(sys.executable, "-c", SCRIPT, json.dumps(server.options)).split() == ["7"] * 4
