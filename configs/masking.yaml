# Removes personal data from sign-ups before they reach Kafka.
#
# A record that is rejected before it is masked would be stored unmasked as a dead letter. So this
# pipeline has no dead-letter topic, and a record that cannot be masked stops its task.
name: masking
source:
  type: kinesis
  stream: sign-ups
transforms:
  - type: replace_field
    exclude: [password, date_of_birth]
  - type: mask_field
    fields: [phone]
    replacement: hidden
  - type: jq
    when: .card.number != null
    value: .card.number |= "****" + (tostring | .[-4:])
  # The same address gives the same pseudonym, so that records can still be joined. Anyone who
  # knows the salt can test a guess, so keep it secret. The salt may contain letters and digits.
  - type: jq
    when: .email != null
    value: |
      "${EMAIL_SALT:-}" as $salt
      | if $salt == "" then error("set the variable EMAIL_SALT") end
      | .email |= ($salt + ascii_downcase | sha256)
sink:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topic: sign-ups

tests:
  - name: secrets are dropped and the rest is masked
    input:
      - value: { id: 1, password: x, phone: "+1 555 0100", card: { number: "4111111111111111" } }
    output:
      - value: { id: 1, phone: hidden, card: { number: "****1111" } }
  - name: what cannot be masked is not delivered
    input:
      - value: id=1,phone=+1 555 0100
    output:
      - rejected: invalid JSON
