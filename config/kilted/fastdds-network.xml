<?xml version="1.0" encoding="UTF-8"?>
<!-- For nodes that talk to other hosts. The launchers set CITYNAV_DATAGRAM, in bytes: where one
     fits an Ethernet frame, a lost frame costs only itself and does not clog reassembly. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <maxMessageSize>8388608</maxMessageSize>
      <segment_size>67108864</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="citynav" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
      <propertiesPolicy>
        <properties>
          <property>
            <name>fastdds.max_message_size</name>
            <value>${CITYNAV_DATAGRAM}</value>
          </property>
        </properties>
      </propertiesPolicy>
      <listenSocketBufferSize>16777216</listenSocketBufferSize>
    </rtps>
  </participant>
  <!-- The nodes move in lockstep, so a lost fragment stalls them all until the next heartbeat. -->
  <data_writer profile_name="citynav_writer" is_default_profile="true">
    <times>
      <heartbeat_period>
        <sec>0</sec>
        <nanosec>20000000</nanosec>
      </heartbeat_period>
    </times>
    <historyMemoryPolicy>PREALLOCATED_WITH_REALLOC</historyMemoryPolicy>
  </data_writer>
</profiles>
