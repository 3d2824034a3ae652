def reason_for(case, message):
    return None
