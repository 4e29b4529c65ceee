"""Create, train, evaluate, infer and restore with the Python client: python client_workflow.py [HOST:PORT]"""

import sys

import hedgerow
import two_day_market as market

with hedgerow.connect(sys.argv[1]) if len(sys.argv) > 1 else hedgerow.local() as client:
    model = client.create_model(market.CONFIG)
    model.register_dataset("gbm", market.partitions("train", "validation"))
    model.upload("train", "train", dataset_id="gbm", first_path=0, **market.arrays(123))
    model.upload("validation", "validation", dataset_id="gbm", first_path=64, **market.arrays(999))
    model.train("train", updates=30)
    print("validation loss:", model.evaluate("validation").loss)

    for replica in (model, client.restore(model.checkpoint())):
        print("holdings:", replica.infer(step=0, features=[[0, 1]], previous_holdings=[[0, 0]])[0].tolist())
        replica.delete()
