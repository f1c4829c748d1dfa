def check(names, output):
    worm = names["worm"]
    assert worm.neurons[["name", "sign"]].to_numpy().tolist() == [["ASHL", -1], ["AVAL", 1], ["DA1", 0]]
    assert worm.select("class=motor").tolist() == worm.select("name=DA1").tolist()
    assert list(names["cns"].edges()) == ["pre", "post", "synapses"] and names["sugar"].size
